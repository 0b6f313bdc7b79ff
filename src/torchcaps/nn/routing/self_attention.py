"""Efficient-CapsNet's self-attention routing."""

import math

import torch
from torch import Tensor, nn

from torchcaps.nn.routing.base import Routed, RoutingAlgorithm, Sizes, truncated_normal_
from torchcaps.nn.routing.registry import register_routing
from torchcaps.ops import self_attention
from torchcaps.ops.backends import Backend
from torchcaps.ops.votes import each_input

_TRUNCATED_STD = 0.87962566  # What is left of a deviation of 1 after a cut at two.


@register_routing("self-attention")
class SelfAttentionRouting(RoutingAlgorithm):
    """See `torchcaps.ops.self_attention_routing`. The couplings leave out the prior."""

    shares_matrices = weighs_votes = ignores_zeros = True
    # With a head's usual votes, one class can take every coupling. Its length then stays at 1 for
    # every image, because this squash leaves it no gradient.
    _head_scale = 1 / 3

    def build(self, sizes: Sizes) -> None:
        self.prior = nn.Parameter(torch.empty(sizes.matrices, sizes.out_capsules))

    def initialise(self, weight: Tensor, sizes: Sizes) -> None:
        fan_in = sizes.in_capsules * sizes.out_capsules * sizes.in_size
        truncated_normal_(weight, math.sqrt(2 / fan_in) / _TRUNCATED_STD)
        nn.init.zeros_(self.prior)

    def forward(
        self,
        u: Tensor,
        weight: Tensor,
        *,
        activation: Tensor | None = None,
        mask: Tensor | None = None,
        backend: Backend = "auto",
    ) -> Routed:
        poses, couplings = self_attention.route(u, weight, self.prior, activation, mask, backend)
        return Routed(poses, None, couplings.unsqueeze(0))

    def score(self, poses: Tensor, activations: Tensor | None) -> tuple[Tensor, None]:
        return (poses.square().sum(-1) + 1e-7).sqrt().clamp(max=1), None

    def vote_weights(self, couplings: Tensor) -> Tensor:
        return couplings + each_input(self.prior, couplings.shape[1])

    def primary(self, s: Tensor) -> Tensor:
        return self_attention.exponential_squash(s)
