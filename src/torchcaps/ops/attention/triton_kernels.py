# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN201, ANN202
"""The Triton kernels of attention routing. Importing this module imports Triton.

Tensors are contiguous, and the votes are [R, M, N, D], with R for all leading axes. The index q
runs over the pairs (m, d).
"""

import triton
import triton.language as tl
from triton.language import constexpr

from torchcaps.ops.dynamic.triton_kernels import kernel, load, store, tile


@kernel
def route(
    votes, weight, s, c, R,
    N: constexpr, M: constexpr, D: constexpr,
    BR: constexpr, BM: constexpr, BQ: constexpr, BD: constexpr, PRECISION: constexpr,
):  # fmt: skip
    """The couplings c [R, N, M] and the sums s [R, N, D]."""
    program = tl.program_id(0).to(tl.int64)
    n, r, m = program % N, program // N * BR + tl.arange(0, BR), tl.arange(0, BM)
    rows = (r * M * N + n) * D
    logits = tl.zeros((BR, BM), tl.float32)
    for start in range(0, M * D, BQ):
        q = (start + tl.arange(0, BQ)).to(tl.int64)
        left = load(votes, rows, r < R, q // D * N * D + q % D, q < M * D)
        right = load(weight, q, q < M * D, (n * M + m) * M * D, m < M)
        logits = tl.dot(left, right, logits, input_precision=PRECISION)
    logits = tl.where((m < M)[None, :], logits, float("-inf"))
    shares = tl.exp(logits - tl.max(logits, 1)[:, None])
    couplings = shares / tl.sum(shares, 1)[:, None]
    store(c, (r * N + n) * M, r < R, m, m < M, couplings)
    for start in range(0, D, BD):
        d = (start + tl.arange(0, BD)).to(tl.int64)
        block = _votes(votes, rows, r < R, m, d, N, M, D)
        store(s, (r * N + n) * D, r < R, d, d < D, tl.sum(couplings[:, :, None] * block, 1))


@triton.jit
def _votes(votes, rows, row_mask, m, d, N: constexpr, M: constexpr, D: constexpr):
    """A block [r, m, d]."""
    m, d = m.to(tl.int64)[None, :, None], d[None, None, :]
    mask = row_mask[:, None, None] & (m < M) & (d < D)
    return tl.load(votes + rows[:, None, None] + m * N * D + d, mask, other=0.0)


@kernel
def logit_gradient(
    votes, c, grad_s, grad_c, grad_logits, R,
    N: constexpr, M: constexpr, D: constexpr, BR: constexpr, BM: constexpr, BD: constexpr,
):  # fmt: skip
    """The gradient of the logits [R, N, M]; `grad_c` is what the caller adds to c's."""
    program = tl.program_id(0).to(tl.int64)
    n, r, m = program % N, program // N * BR + tl.arange(0, BR), tl.arange(0, BM)
    grad = load(grad_c, (r * N + n) * M, r < R, m, m < M)
    for start in range(0, D, BD):
        d = (start + tl.arange(0, BD)).to(tl.int64)
        block = _votes(votes, (r * M * N + n) * D, r < R, m, d, N, M, D)
        grad += tl.sum(block * load(grad_s, (r * N + n) * D, r < R, d, d < D)[:, None, :], 2)
    couplings = load(c, (r * N + n) * M, r < R, m, m < M)
    grad = couplings * (grad - tl.sum(couplings * grad, 1)[:, None])
    store(grad_logits, (r * N + n) * M, r < R, m, m < M, grad)


@kernel
def gradients(
    votes, weight, c, grad_s, grad_logits, grad_votes, parts, R, steps,
    N: constexpr, M: constexpr, D: constexpr, BR: constexpr, BM: constexpr, BQ: constexpr,
    PRECISION: constexpr,
):  # fmt: skip
    """The votes' gradient, and the weight's in parts that each sum over `steps` tiles."""
    q, rest = tile(tl.program_id(0).to(tl.int64), M * D, BQ)
    n, part, m, inside = rest % N, rest // N, tl.arange(0, BM), q < M * D
    weights = load(weight, (n * M + m) * M * D, m < M, q, inside)
    columns, total = q // D * N * D + q % D, tl.zeros((BM, BQ), tl.float32)
    for step in range(steps):
        r = (part * steps + step) * BR + tl.arange(0, BR)
        rows = r * N + n
        grad = load(grad_logits, rows * M, r < R, m, m < M)
        direct = load(c, rows * M, r < R, q // D, inside)
        direct *= load(grad_s, rows * D, r < R, q % D, inside)
        both = tl.dot(grad, weights, direct, input_precision=PRECISION)
        store(grad_votes, (r * M * N + n) * D, r < R, columns, inside, both)
        block = load(votes, (r * M * N + n) * D, r < R, columns, inside)
        total = tl.dot(tl.trans(grad), block, total, input_precision=PRECISION)
    store(parts, ((part * N + n) * M + m) * M * D, m < M, q, inside, total)
