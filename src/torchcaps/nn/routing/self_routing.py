"""Self-Routing."""

import math

import torch
from torch import Tensor, nn

from torchcaps.nn.routing.base import ActivatedRouting, Routed, Sizes
from torchcaps.nn.routing.registry import register_routing
from torchcaps.ops import gated
from torchcaps.ops.backends import Backend


@register_routing("self-routing")
class SelfRouting(ActivatedRouting):
    """See `torchcaps.ops.self_routing`. Its scores sum to 1, and do not depend on `weight`."""

    loss = "cross-entropy"
    ignores_zeros = scores_sum_to_one = True
    # The gate alone decides the scores, and longer poses let it learn at a head's usual rate.
    _pose_scale = 4.0

    def build(self, sizes: Sizes) -> None:
        T, J = sizes.matrices, sizes.out_capsules
        self.gate_weight = nn.Parameter(torch.empty(T, J, sizes.in_size))
        self.gate_bias = nn.Parameter(torch.empty(T, J))

    def initialise(self, weight: Tensor, sizes: Sizes) -> None:
        bound = math.sqrt(6 / math.prod(weight.shape[1:]))
        nn.init.uniform_(weight, -bound, bound)
        nn.init.zeros_(self.gate_weight)
        nn.init.zeros_(self.gate_bias)

    def forward(
        self,
        u: Tensor,
        weight: Tensor,
        *,
        activation: Tensor | None = None,
        mask: Tensor | None = None,
        backend: Backend = "auto",
    ) -> Routed:
        u, activation = self.split(u, activation)
        poses, a, c = gated.route(
            u, weight, activation, self.gate_weight, self.gate_bias, mask, backend
        )
        return Routed(poses, a, c.unsqueeze(0))

    def _adapt_to_many_classes(self, sizes: Sizes, *, as_named: bool) -> None:
        # The logits have further to go. As measured, only long poses bear a larger scale.
        self._pose_scale *= max(1, min(3, math.sqrt(sizes.out_capsules / 10), sizes.in_size / 10))
