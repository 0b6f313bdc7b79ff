"""EM routing."""

import math

import torch
from torch import Tensor, nn

from torchcaps.nn.routing.base import ActivatedRouting, Routed, Sizes, truncated_normal_
from torchcaps.nn.routing.registry import register_routing
from torchcaps.ops import em
from torchcaps.ops.backends import Backend
from torchcaps.ops.checks import check_counts


@register_routing("em")
class EMRouting(ActivatedRouting):
    """See `torchcaps.ops.em_routing`."""

    loss = "spread"
    _starts_even = False

    def __init__(self, iterations: int = 3) -> None:
        super().__init__()
        check_counts(iterations=iterations)
        self.iterations = iterations

    def build(self, sizes: Sizes) -> None:
        self.beta_u = nn.Parameter(torch.empty(sizes.out_capsules))
        self.beta_a = nn.Parameter(torch.empty(sizes.out_capsules))

    def initialise(self, weight: Tensor, sizes: Sizes) -> None:
        truncated_normal_(weight, 2 / math.sqrt(sizes.in_size))
        bound = math.sqrt(6 / (sizes.out_capsules + 1))
        nn.init.uniform_(self.beta_u, -bound, bound)
        truncated_normal_(self.beta_a, 500, mean=-1000)
        if self._starts_even:
            nn.init.zeros_(self.beta_u)
            nn.init.zeros_(self.beta_a)

    def _adapt_to_many_classes(self, sizes: Sizes, *, as_named: bool) -> None:
        # A head has few distinct votes, and further iterations fit each Gaussian to a single one.
        self.iterations = 1 if as_named else self.iterations
        # Large matrices keep the optimiser's steps from scattering the votes.
        self._head_start, self._starts_even = 3.0, True
        # Votes with a deviation near 1 cost nothing, so the cost can weigh more without saturating.
        self._pose_scale = 0.38 * math.sqrt(sizes.out_size / sizes.in_size) / self._head_start
        self._activation_scale = 0.5 / (1 - 0.95**self.iterations)

    def forward(
        self,
        u: Tensor,
        weight: Tensor,
        *,
        activation: Tensor | None = None,
        mask: Tensor | None = None,
        backend: Backend = "auto",
    ) -> Routed:
        u, a = self.split(u, activation)
        return Routed(
            *em.route(u, weight, a, self.beta_u, self.beta_a, self.iterations, mask, backend)
        )
