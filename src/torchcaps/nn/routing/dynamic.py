"""Dynamic routing, on the fused kernels."""

import torch
from torch import Tensor, nn

from torchcaps.nn.routing.base import Routed, RoutingAlgorithm, Sizes, initialise_for_squash
from torchcaps.nn.routing.registry import register_routing
from torchcaps.ops import dynamic
from torchcaps.ops.backends import Backend
from torchcaps.ops.checks import check_counts


@register_routing("dynamic")
class DynamicRouting(RoutingAlgorithm):
    """See `torchcaps.ops.dynamic_routing`. Activations weigh the votes' sums, not their logits."""

    shares_matrices = weighs_votes = ignores_zeros = True
    _sees_autocast = True  # It lets the GPU's kernels use tensor cores.

    def __init__(
        self,
        iterations: int = 3,
        *,
        bias: bool = False,
        leaky: bool = False,
        detach: bool = False,
        sharpness: float = 1.0,
    ) -> None:
        super().__init__()
        check_counts(iterations=iterations)
        self.iterations, self.leaky, self.detach, self._has_bias = iterations, leaky, detach, bias
        self.sharpness = sharpness
        self.bias: Tensor | None = None

    def build(self, sizes: Sizes) -> None:
        self._crowding = max(sizes.out_capsules / 16, 1)
        if self._has_bias:
            self.bias = nn.Parameter(torch.empty(sizes.out_capsules, sizes.out_size))

    def initialise(self, weight: Tensor, sizes: Sizes) -> None:
        initialise_for_squash(weight, sizes.in_capsules, self.iterations, self.leaky)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self,
        u: Tensor,
        weight: Tensor,
        *,
        activation: Tensor | None = None,
        mask: Tensor | None = None,
        return_couplings: bool = True,
        backend: Backend = "auto",
        bias: Tensor | None = None,
    ) -> Routed:
        """`bias` comes from a layer that holds it in the routing's place."""
        bias = self.bias if bias is None else bias
        options = bias, self.iterations, self.leaky, self.detach, return_couplings, backend
        v, couplings = dynamic.route(u, weight, activation, mask, *options, self.sharpness)
        return Routed(v, None, couplings)

    def vote_weights(self, couplings: Tensor) -> Tensor | None:
        return None if self._has_bias else couplings

    def weigh_positions(
        self, u: Tensor, share: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        # With many classes, the sums make up for couplings of 1 / J.
        return u, share * self._crowding
