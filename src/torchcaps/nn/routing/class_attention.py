"""Class attention: each output chooses its inputs, as in AR CapsNet, but over positions."""

import math

import torch
from torch import Tensor, nn

from torchcaps.nn.routing.base import Routed, RoutingAlgorithm, Sizes
from torchcaps.nn.routing.registry import register_routing
from torchcaps.ops import squash, votes
from torchcaps.ops.precision import at_least_float32, result_dtype, without_autocast


@register_routing("class-attention")
class ClassAttention(RoutingAlgorithm):
    """Each output attends, for each of the T channels m, to the positions p that interest it.

        c[:,m,j] = softmax over p of a linear function of all the capsules at p, divided by T
        v[j]     = squash(Σ_p Σ_m c[p,m,j] · u[p,m] · weight[m,j])

    Where no positions share the matrices, the softmax runs over all the inputs, and each one's
    logit is a linear function of it alone. Activations multiply the softmax's terms.
    """

    sums_over = "inputs"
    shares_matrices = True

    def build(self, sizes: Sizes) -> None:
        self.shared, T, K = sizes.shared, sizes.matrices, sizes.in_size
        width = T * K if self.shared else K
        self.query = nn.Parameter(torch.empty(T, sizes.out_capsules, width))

    def initialise(self, weight: Tensor, sizes: Sizes) -> None:
        # The mean of T unrelated votes is then 1.5 times as long as an input.
        nn.init.normal_(weight, std=1.5 * math.sqrt(sizes.matrices / sizes.out_size))
        nn.init.zeros_(self.query)

    def forward(
        self,
        u: Tensor,
        weight: Tensor,
        *,
        activation: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Routed:
        x, weight = votes.routing_inputs(u, weight, mask)
        (T, _, K, _), dtype = weight.shape, result_dtype(u)
        a = votes.input_weights(activation, u, mask)
        with without_autocast(u):
            # Capsules shorter than 1 have elements of about 1 / √K.
            query, grouped = at_least_float32(self.query) * math.sqrt(K), votes.by_matrix(x, T)
            if self.shared:
                logits = torch.einsum("bpf,tjf->bptj", grouped.flatten(2), query)
            else:
                logits = torch.einsum("bptk,tjk->bptj", grouped, query)
            logits = logits.flatten(1, 2) + torch.where(a > 0, a.clamp(min=1e-30).log(), -1e30)
            if self.shared:
                c = votes.by_matrix(logits, T).softmax(1).flatten(1, 2) / T
            else:
                c = logits.softmax(1)
            c = votes.masked(c, mask)
            v = squash(votes.sum_votes(c, x, weight))
        return Routed(v.to(dtype), None, c.unsqueeze(0).to(dtype))

    def vote_weights(self, couplings: Tensor) -> Tensor:
        return couplings

    def primary(self, s: Tensor) -> Tensor:
        root = math.sqrt(s.shape[-1])
        return torch.tanh(s * (root / 2)) / root

    def weigh_positions(
        self, u: Tensor, share: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        return u, share
