"""The passes of attention routing on Triton: the buffers and the tiles."""

from torch import Tensor

from torchcaps.ops.attention import triton_kernels as kernels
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


def forward(votes: Tensor, weight: Tensor, tensor_cores: bool) -> tuple[Tensor, Tensor]:
    """Returns the sums [R, N, D] and the couplings [R, N, M] of votes [R, M, N, D]."""
    R, M, N, D = votes.shape
    s, couplings = votes.new_empty(R, N, D), votes.new_empty(R, N, M)
    tile = _row_tile(M, D)
    with launching_on(votes.device):
        kernels.route[(tiles(R, tile["BR"]) * N,)](
            *(aligned(votes), aligned(weight), s, couplings, R, N, M, D),
            **tile,
            BQ=32 if M <= 64 else SHORTEST_DOT,
            **product_options(tensor_cores),
        )
    return s, couplings


def backward(
    votes: Tensor,
    weight: Tensor,
    couplings: Tensor,
    grad_s: Tensor,
    grad_couplings: Tensor,
    tensor_cores: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the votes and the weight."""
    R, M, N, D = votes.shape
    votes, couplings, grad_s, grad_c = map(aligned, (votes, couplings, grad_s, grad_couplings))
    tile, BQ = _row_tile(M, D), block_for(M * D, SHORTEST_DOT, 64 if M <= 32 else SHORTEST_DOT)
    programs = tiles(M * D, BQ) * N
    count, steps = split(R, SHORTEST_DOT, programs)
    grad_logits, grad_votes = votes.new_empty(R, N, M), votes.new_empty(votes.shape)
    parts = votes.new_empty(count, *weight.shape)
    with launching_on(votes.device):
        kernels.logit_gradient[(tiles(R, tile["BR"]) * N,)](
            *(votes, couplings, grad_s, grad_c, grad_logits, R, N, M, D),
            **tile,
            **LAUNCH_OPTIONS,
        )
        kernels.gradients[(programs * count,)](
            *(votes, aligned(weight), couplings, grad_s, grad_logits, grad_votes, parts),
            *(R, steps, N, M, D),
            BR=SHORTEST_DOT,
            BM=block_for(M, SHORTEST_DOT),
            BQ=BQ,
            **product_options(tensor_cores),
        )
    return grad_votes, parts.sum(0)


def _row_tile(M: int, D: int) -> dict[str, int]:
    """A block [BR, BM, BD] of at most 4096 votes, with all M in it for the softmax."""
    BM = block_for(M)
    BR = max(min(1024 // BM, 16), 1)
    return {"BR": BR, "BM": BM, "BD": block_for(D, 1, 4096 // (BR * BM))}
