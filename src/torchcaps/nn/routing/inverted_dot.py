"""Inverted dot-product attention routing."""

import math

import torch
from torch import Tensor, nn

from torchcaps.nn.routing.base import Routed, RoutingAlgorithm, Sizes
from torchcaps.nn.routing.registry import register_routing
from torchcaps.ops import inverted_dot
from torchcaps.ops.backends import Backend
from torchcaps.ops.checks import check_counts


@register_routing("inverted-dot")
class InvertedDotRouting(RoutingAlgorithm):
    """See `torchcaps.ops.inverted_dot_routing`.

    The paper reads a class's logit from its pose by a linear map. Its sigmoid is the activation
    here, in hidden layers too, so that a capsule's length means what it does in other routings.
    """

    loss = "cross-entropy"
    shares_matrices = weighs_votes = ignores_zeros = True

    def __init__(self, iterations: int = 2) -> None:
        super().__init__()
        check_counts(iterations=iterations)
        self.iterations = iterations

    def build(self, sizes: Sizes) -> None:
        self.norm_weight = nn.Parameter(torch.empty(sizes.out_size))
        self.norm_bias = nn.Parameter(torch.empty(sizes.out_size))
        self.readout = nn.Linear(sizes.out_size, 1)

    def initialise(self, weight: Tensor, sizes: Sizes) -> None:
        variance = sizes.out_capsules / (sizes.in_capsules * sizes.in_size)
        nn.init.normal_(weight, std=math.sqrt(variance))
        nn.init.ones_(self.norm_weight)
        nn.init.zeros_(self.norm_bias)
        self.readout.reset_parameters()

    def forward(
        self,
        u: Tensor,
        weight: Tensor,
        *,
        activation: Tensor | None = None,
        mask: Tensor | None = None,
        backend: Backend = "auto",
    ) -> Routed:
        norm = self.norm_weight, self.norm_bias
        poses, couplings = inverted_dot.route(
            u, weight, *norm, self.iterations, activation, mask, backend
        )
        return Routed(poses, self.readout(poses)[..., 0].sigmoid(), couplings)

    def score(self, poses: Tensor, activations: Tensor | None) -> tuple[Tensor, Tensor]:
        logits = self.readout(poses)[..., 0]
        return logits.softmax(-1), logits
