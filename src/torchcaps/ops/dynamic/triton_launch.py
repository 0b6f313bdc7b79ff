"""The passes of dynamic routing on Triton: the buffers, the tiles and the order of the kernels.

The logit at iteration t is vote · (v⁰ + … + vᵗ⁻¹), so the backward pass needs only each
iteration's sums and this running total, all [B, J, D]. One iteration's couplings, [B, J, I], pass
from kernel to kernel in a scratch buffer.
"""

from torch import Tensor

from torchcaps.ops.dynamic import triton_kernels as kernels
from torchcaps.ops.dynamic.triton_tiles import (
    LAUNCH_OPTIONS,
    SHORTEST_DOT,
    block_for,
    launching_on,
    split,
    tiles,
)


def forward(
    u: Tensor, weight: Tensor, bias: Tensor | None, iterations: int, leaky: bool, keep: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns v, the couplings (empty unless `keep`) and the state for `backward`."""
    passes = _Passes(u, weight, leaky)
    B, I, J, D = passes.B, passes.I, passes.J, passes.D
    bias = None if bias is None else bias.contiguous()
    v, state = u.new_empty(B, J, D), u.new_empty(2 * iterations - 1, B, J, D)
    sums, totals = _unpack(state)
    couplings = u.new_empty(iterations if keep else min(iterations - 1, 1), B, J, I)
    parts = passes.new_parts()
    with launching_on(u.device):
        for t, earlier in enumerate(totals):
            c = None if earlier is None else couplings[t if keep else 0]
            if c is not None:
                passes.couple(earlier, c)
            passes.sum_votes(c, parts)
            if t < iterations - 1:
                passes.squash(parts, bias, earlier, sums[t], totals[t + 1])
            else:
                passes.squash(parts, bias, None, sums[t], v)
    if not keep:
        return v, u.new_empty(0), state
    couplings[0] = passes.uniform
    return v, u.new_empty(iterations, B, I, J).copy_(couplings.mT), state


def backward(
    u: Tensor,
    weight: Tensor,
    state: Tensor,
    grad_v: Tensor,
    grad_couplings: Tensor | None,
    leaky: bool,
    detach: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of u, the weight and the bias."""
    passes = _Passes(u, weight, leaky)
    sums, totals = _unpack(state)
    # With constant couplings, the result depends on the last iteration alone.
    order = range(len(sums))[::-1][: 1 if detach else None]
    grad_sums = u.new_empty(len(order), *grad_v.shape)
    scratch = u.new_empty(0 if len(sums) == 1 else 2 - detach, passes.B, passes.J, passes.I)
    grad_u, weight_parts = u.new_empty(u.shape), passes.new_weight_parts()
    # Every later iteration reads v through the running total, so its gradient is a running sum.
    grad_parts, total_parts = grad_v.contiguous().unsqueeze(0), passes.new_parts()
    with launching_on(u.device):
        for step, t in enumerate(order):
            grad_s, earlier, c, grad_logits = grad_sums[step], totals[t], None, None
            passes.squash_backward(grad_parts, sums[t], grad_s)
            if t and detach:
                c = scratch[0]
                passes.couple(earlier, c)
            elif t:
                c, grad_logits = scratch[0], scratch[1]
                grad_c = None if grad_couplings is None else grad_couplings[t].mT.contiguous()
                passes.couple(earlier, c, grad_s, grad_c, grad_logits)
                passes.sum_votes(grad_logits, total_parts, add=step > 0)
                grad_parts = total_parts
            vote_gradient = (c, grad_s, grad_logits, earlier)
            passes.input_gradient(vote_gradient, grad_u, add=step > 0)
            passes.weight_gradient(vote_gradient, weight_parts, add=step > 0)
    grad_weight = weight_parts[0] if len(weight_parts) == 1 else weight_parts.sum(0)
    return grad_u, grad_weight, grad_sums.sum((0, 1))


def _unpack(state: Tensor) -> tuple[list[Tensor], list[Tensor | None]]:
    """For each iteration, s before the squash and the total of the earlier outputs."""
    slabs = list(state.contiguous().unbind())
    iterations = (len(slabs) + 1) // 2
    return slabs[:iterations], [None, *slabs[iterations:]]


class _Passes:
    """Launches each kernel with tiles that suit one call's sizes."""

    def __init__(self, u: Tensor, weight: Tensor, leaky: bool) -> None:
        self.u, self.weight, self.leaky = u.contiguous(), weight.contiguous(), leaky
        (B, I, _), (T, J, K, D) = u.shape, weight.shape
        self.B, self.I, self.J, self.K, self.D, self.P = B, I, J, K, D, I // T
        self.uniform = 1 / (J + leaky)
        self.sizes = {"T": T, "J": J, "K": K, "D": D, "BD": block_for(D, SHORTEST_DOT, 32)}
        self.BB = block_for(B, SHORTEST_DOT, 32)
        d_tiles = tiles(D, self.sizes["BD"])

        self.sum_tile = {"BB": block_for(B, SHORTEST_DOT, 64), "BQ": 32}
        self.sum_programs = tiles(B, self.sum_tile["BB"]) * J * d_tiles
        self.sum_parts, self.sum_span = split(I * K, 32, self.sum_programs)

        self.weight_tile = {"BQ": block_for(T * K, SHORTEST_DOT, 64), "BR": 16}
        self.weight_programs = tiles(T * K, self.weight_tile["BQ"]) * J * d_tiles
        self.weight_parts, self.weight_span = split(B * self.P, 16, self.weight_programs)

        whole = block_for(D)
        self.row_tile = {"BD": whole, "BR": max(64 // whole, 1), "BP": 8 if whole <= 256 else 1}
        self.row_grid = (tiles(B * J, self.row_tile["BR"]),)

    def new_parts(self) -> Tensor:
        return self.u.new_empty(self.sum_parts, self.B, self.J, self.D)

    def new_weight_parts(self) -> Tensor:
        return self.u.new_empty(self.weight_parts, *self.weight.shape)

    def sum_votes(self, c: Tensor | None, parts: Tensor, *, add: bool = False) -> None:
        kernels.sum_votes[(self.sum_programs * self.sum_parts,)](
            *(self.u, self.weight, c, parts, self.B, self.I, self.sum_span, self.uniform),
            **self.sizes,
            **self.sum_tile,
            ADD=add,
            num_stages=2,
            **LAUNCH_OPTIONS,
        )

    def couple(
        self,
        earlier: Tensor | None,
        c: Tensor,
        grad_s: Tensor | None = None,
        grad_c: Tensor | None = None,
        grad_logits: Tensor | None = None,
    ) -> None:
        BK = block_for(self.K, 1, 64)
        BI = min(64 // BK, 16)
        kernels.couple[(tiles(self.B, self.BB) * tiles(self.I, BI),)](
            *(self.u, self.weight, earlier, c, grad_s, grad_c, grad_logits, self.B, self.I),
            **self.sizes,
            BB=self.BB,
            BI=BI,
            BK=BK,
            LEAKY=self.leaky,
            num_stages=2,
            **LAUNCH_OPTIONS,
        )

    def squash(
        self,
        parts: Tensor,
        bias: Tensor | None,
        earlier: Tensor | None,
        s: Tensor,
        out: Tensor | None,
    ) -> None:
        kernels.squash[self.row_grid](
            *(parts, bias, earlier, s, out, len(parts), self.B * self.J, self.J, self.D),
            **self.row_tile,
            **LAUNCH_OPTIONS,
        )

    def squash_backward(self, parts: Tensor, s: Tensor, grad_s: Tensor) -> None:
        kernels.squash_backward[self.row_grid](
            parts, s, grad_s, len(parts), self.B * self.J, self.D, **self.row_tile, **LAUNCH_OPTIONS
        )

    def input_gradient(self, terms: tuple[Tensor | None, ...], out: Tensor, *, add: bool) -> None:
        kernels.input_gradient[(tiles(self.B, self.BB) * tiles(self.I * self.K, 64),)](
            *(self.weight, *terms, out, self.B, self.I, self.uniform),
            **self.sizes,
            BB=self.BB,
            BQ=64,
            ADD=add,
            num_stages=2,
            **LAUNCH_OPTIONS,
        )

    def weight_gradient(self, terms: tuple[Tensor | None, ...], out: Tensor, *, add: bool) -> None:
        # The kernel divides by P, so no inputs are passed as no samples.
        B, P = (self.B, self.P) if self.P else (0, 1)
        kernels.weight_gradient[(self.weight_programs * self.weight_parts,)](
            *(self.u, *terms, out, B, P, self.weight_span, self.uniform),
            **self.sizes,
            **self.weight_tile,
            ADD=add,
            num_stages=2,
            **LAUNCH_OPTIONS,
        )
