"""The passes of dynamic routing on Triton: the buffers, the tiles and the order of the kernels.

The logit at iteration t is vote · (v⁰ + … + vᵗ⁻¹), so the backward pass needs only each
iteration's sums and this running total, all [B, J, D]. No tile depends on the batch or on the
number of inputs, so one set of binaries serves all of a layer's calls.
"""

from torch import Tensor

from torchcaps.ops.dynamic import triton_kernels as kernels
from torchcaps.ops.dynamic.triton_tiles import (
    LAUNCH_OPTIONS,
    SHORTEST_DOT,
    aligned,
    block_for,
    launching_on,
    product_options,
    split,
    tiles,
)

_SAMPLES = 32  # In a tile.
_FEW_PARTS = 4  # So few that every program of the next kernel can add them up for itself.
_LONGEST_PART = 64  # In tiles. Beyond it, more parts are worth a launch to add them.


def forward(
    u: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    iterations: int,
    leaky: bool,
    keep: bool,
    tensor_cores: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns v, the couplings (empty unless `keep`) and the state for `backward`."""
    passes, last = _Passes(u, weight, leaky, tensor_cores), iterations - 1
    u, weight, B, I, J, D = passes.u, passes.weight, passes.B, passes.I, passes.J, passes.D
    bias = None if bias is None else aligned(bias)
    v, state = u.new_empty(B, J, D), u.new_empty(2 * iterations - 1, B, J, D)
    couplings = u.new_empty(iterations if keep else min(last, 1), B, J, I)

    def squash(parts: Tensor, t: int) -> None:
        kernels.squash[passes.row_grid](
            parts, bias, state, v, B, t, last, len(parts), **passes.row_options
        )

    with launching_on(u.device):
        first_parts = passes.sum_uniformly()
        waiting = len(first_parts) if last and len(first_parts) <= _FEW_PARTS else 0
        if not waiting:
            squash(first_parts, 0)
        transposed, parts = (passes.transposed(), passes.new_parts()) if last else (u, u)
        for t in range(1, iterations):
            kernels.iterate[passes.grid](
                *(u, weight, transposed, bias, first_parts, state, couplings, parts),
                *(B, passes.P, t, t if keep else 0, passes.steps, waiting if t == 1 else 0),
                BP=min(_FEW_PARTS, passes.row_options["BP"]),
                **passes.iteration_options,
            )
            squash(parts, t)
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
    tensor_cores: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of u, of the weight, and of the sums s that reach the result."""
    passes, last = _Passes(u, weight, leaky, tensor_cores), len(state) // 2
    u, weight, B = passes.u, passes.weight, passes.B
    state, grad_v, transposed = aligned(state), aligned(grad_v), passes.transposed()
    grad_c = None if grad_couplings is None or detach else aligned(grad_couplings.mT)
    # With constant couplings, the result depends on the last iteration alone.
    order = range(last, 0, -1)[: 1 if detach else None]
    grad_sums = u.new_empty(1 if detach else last + 1, *grad_v.shape)
    factors = u.new_empty(len(order) * (1 if detach else 2), B, passes.J, passes.I)
    # Every later iteration reads v through the running total, so its gradient is a running sum.
    parts = passes.new_parts() if last else grad_v.unsqueeze(0)

    def squash_backward(t: int) -> None:
        kernels.squash_backward[passes.row_grid](
            parts, state, grad_sums, B, t, last, len(parts), **passes.row_options
        )

    with launching_on(u.device):
        if not last:
            squash_backward(0)
        for t in order:
            kernels.iterate_backward[passes.grid](
                *(u, weight, transposed, state, grad_v, grad_c, grad_sums, factors, parts),
                *(B, passes.P, t, last, passes.steps),
                DETACH=detach,
                **passes.iteration_options,
            )
            if not detach:
                squash_backward(t - 1)
        return *passes.gradients(transposed, state, grad_sums, factors), grad_sums


class _Passes:
    """One call's sizes, with the tiles and grids that suit them."""

    def __init__(self, u: Tensor, weight: Tensor, leaky: bool, tensor_cores: bool) -> None:
        self.u, self.weight = aligned(u), aligned(weight)
        (B, I, _), (T, J, K, D) = u.shape, weight.shape
        self.B, self.I, self.T, self.J, self.K, self.D, self.P = B, I, T, J, K, D, I // T
        self.uniform = 1 / (J + leaky)
        BK, BD, whole = block_for(K, 1, 64), block_for(D, SHORTEST_DOT, 32), block_for(D)
        BI = min(64 // BK, 16)
        self.d_tiles = tiles(D, BD)
        self.options = {"T": T, "J": J, "K": K, "D": D, "BD": BD} | product_options(tensor_cores)

        self.parts, self.steps = split(I, BI, tiles(B, _SAMPLES))
        self.grid = (tiles(B, _SAMPLES) * self.parts,)
        tile = {"BB": _SAMPLES, "BI": BI, "BK": BK, "BQ": 32, "BR": max(512 // whole, 1)}
        self.iteration_options = self.options | tile | {"WHOLE": whole, "LEAKY": leaky}

        tile = {"BP": 8 if whole <= 256 else 1, "BR": max(64 // whole, 1), "WHOLE": whole}
        self.row_grid = (tiles(B * J, tile["BR"]),)
        self.row_options = {"J": J, "D": D} | tile | LAUNCH_OPTIONS

    def transposed(self) -> Tensor:
        return self.weight.permute(3, 1, 0, 2).contiguous()

    def new_parts(self) -> Tensor:
        return self.u.new_empty(self.parts, self.B, self.J, self.D)

    def sum_uniformly(self) -> Tensor:
        BB, BQ, size = 16, 64, self.I * self.K
        programs = tiles(self.B, BB) * self.J * self.d_tiles
        count, steps = split(size, BQ, programs, max(_FEW_PARTS, tiles(size, BQ * _LONGEST_PART)))
        parts = self.u.new_empty(count, self.B, self.J, self.D)
        kernels.sum_uniformly[(programs * count,)](
            *(self.u, self.weight, parts, self.B, self.P, steps, self.uniform),
            BB=BB,
            BQ=BQ,
            **self.options,
        )
        return parts

    def gradients(
        self, transposed: Tensor, state: Tensor, grad_sums: Tensor, factors: Tensor
    ) -> tuple[Tensor, Tensor]:
        BQ, BW = 64, block_for(self.T * self.K, SHORTEST_DOT, 64)
        input_programs = tiles(self.B, _SAMPLES) * tiles(self.I * self.K, BQ)
        weight_programs = tiles(self.T * self.K, BW) * self.J * self.d_tiles
        count, steps = split(self.B * self.P, _SAMPLES, weight_programs)
        grad_u, parts = self.u.new_empty(self.u.shape), self.u.new_empty(count, *self.weight.shape)
        kernels.gradients[(input_programs + weight_programs * count,)](
            *(self.u, transposed, state, grad_sums, factors, grad_u, parts, self.B, self.P),
            *(len(state) // 2, 2 * len(grad_sums) - 1, len(factors), input_programs, steps),
            self.uniform,
            BB=_SAMPLES,
            BQ=BQ,
            BW=BW,
            **self.options,
        )
        return grad_u, parts[0] if count == 1 else parts.sum(0)
