"""The passes of attention routing on Triton: the buffers and the tiles."""

from torch import Tensor

from torchcaps.ops.attention import triton_kernels as kernels
from torchcaps.ops.dynamic.triton_tiles import (
    LAUNCH_OPTIONS,
    SHORTEST_DOT,
    block_for,
    launching_on,
    split,
    tiles,
)


def forward(votes: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the sums [R, N, D] and the couplings [R, N, M] of votes [R, N, M, D]."""
    R, N, M, D = votes.shape
    s, couplings = votes.new_empty(R, N, D), votes.new_empty(R, N, M)
    tile = _row_tile(M, D)
    with launching_on(votes.device):
        kernels.route[(tiles(R, tile["BR"]) * N,)](
            *(votes, weight.contiguous(), s, couplings, R, *votes.stride(), N, M, D),
            **tile,
            BQ=32 if M <= 64 else SHORTEST_DOT,
            num_stages=2,
            **LAUNCH_OPTIONS,
        )
    return s, couplings


def backward(
    votes: Tensor, weight: Tensor, couplings: Tensor, grad_s: Tensor, grad_couplings: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the gradients of the votes and the weight."""
    R, N, M, D = votes.shape
    couplings, grad_s = couplings.contiguous(), grad_s.contiguous()
    grad_c = grad_couplings.contiguous()
    tile, BQ = _row_tile(M, D), block_for(M * D, SHORTEST_DOT, 64 if M <= 32 else SHORTEST_DOT)
    programs = tiles(M * D, BQ) * N
    count, span = split(R, SHORTEST_DOT, programs)
    grad_logits, grad_votes = votes.new_empty(R, N, M), votes.new_empty(R, N, M, D)
    parts = votes.new_empty(count, *weight.shape)
    with launching_on(votes.device):
        kernels.logit_gradient[(tiles(R, tile["BR"]) * N,)](
            *(votes, couplings, grad_s, grad_c, grad_logits, R, *votes.stride(), N, M, D),
            **tile,
            **LAUNCH_OPTIONS,
        )
        kernels.gradients[(programs * count,)](
            *(votes, weight.contiguous(), couplings, grad_s, grad_logits, grad_votes, parts),
            *(R, span, *votes.stride(), N, M, D),
            BR=SHORTEST_DOT,
            BM=block_for(M, SHORTEST_DOT),
            BQ=BQ,
            num_stages=2,
            **LAUNCH_OPTIONS,
        )
    return grad_votes, parts.sum(0)


def _row_tile(M: int, D: int) -> dict[str, int]:
    """A block [BR, BM, BD] of at most 4096 votes, with all M in it for the softmax."""
    BM = block_for(M)
    BR = max(min(1024 // BM, 16), 1)
    return {"BR": BR, "BM": BM, "BD": block_for(D, 1, 4096 // (BR * BM))}
