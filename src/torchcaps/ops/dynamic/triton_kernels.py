# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN201, ANN202
"""The Triton kernels of dynamic routing. Importing this module imports Triton.

Every large sum in routing, forward and backward, is a derivative of one form,

    Σ c[b,j,i] · u[b,i,k] · weight[i,j,k,d] · y[b,j,d],

so each is a tiled matrix product in which the votes, u · weight, never appear. The index q runs
over the pairs (i, k). Tensors are contiguous float32. Every offset descends from a 64-bit program
index, and the grid has one axis, because CUDA's other two end at 65,535.
"""

import triton
import triton.language as tl
from triton.language import constexpr


@triton.jit
def tile(program, size, BLOCK: constexpr):
    """Takes one axis out of a program's index: its positions on that axis, and the rest."""
    tiles = tl.cdiv(size, BLOCK)
    return program % tiles * BLOCK + tl.arange(0, BLOCK), program // tiles


@triton.jit
def load(pointer, rows, row_mask, columns, column_mask):
    mask = row_mask[:, None] & column_mask[None, :]
    return tl.load(pointer + rows[:, None] + columns[None, :], mask, other=0.0)


@triton.jit
def store(pointer, rows, row_mask, columns, column_mask, values, ADD: constexpr):
    if ADD:
        values += load(pointer, rows, row_mask, columns, column_mask)
    mask = row_mask[:, None] & column_mask[None, :]
    tl.store(pointer + rows[:, None] + columns[None, :], values, mask)


@triton.jit
def _project(y, y_rows, y_mask, weight, weight_rows, weight_mask, D: constexpr, BD: constexpr):
    """Σ_d y[b,j,d] · weight[i,j,k,d] as a tile [b, q]."""
    total = tl.zeros((y_rows.shape[0], weight_rows.shape[0]), tl.float32)
    for start in range(0, D, BD):
        d = start + tl.arange(0, BD)
        left = load(y, y_rows * D, y_mask, d, d < D)
        right = load(weight, d, d < D, weight_rows * D, weight_mask)
        total = tl.dot(left, right, total, input_precision="ieee")
    return total


@triton.jit
def sum_votes(
    u, weight, c, parts, B, I, span, uniform,
    T: constexpr, J: constexpr, K: constexpr, D: constexpr,
    BB: constexpr, BQ: constexpr, BD: constexpr, ADD: constexpr,
):  # fmt: skip
    """parts[part,b,j,:] = Σ_i c[b,j,i] · vote[b,i,j,:], each part over `span` values of q."""
    d, rest = tile(tl.program_id(0).to(tl.int64), D, BD)
    b, rest = tile(rest, B, BB)
    j, part = rest % J, rest // J
    total = tl.zeros((BB, BD), tl.float32)
    for start in range(0, span, BQ):
        q = part * span + start + tl.arange(0, BQ)
        i = q // K
        left = load(u, b * I * K, b < B, q, i < I)
        if c is not None:
            left *= load(c, (b * J + j) * I, b < B, i, i < I)
        right = load(weight, ((i % T * J + j) * K + q % K) * D, i < I, d, d < D)
        total = tl.dot(left, right, total, input_precision="ieee")
    if c is None:
        total *= uniform
    store(parts, ((part * B + b) * J + j) * D, b < B, d, d < D, total, ADD)


@triton.jit
def _agreement(
    u, weight, y, b, first, j, B, I,
    T: constexpr, J: constexpr, K: constexpr, D: constexpr,
    BB: constexpr, BI: constexpr, BK: constexpr, BD: constexpr,
):  # fmt: skip
    """vote[b,i,j,:] · y[b,j,:] as a tile [b, i], for the capsules from `first` on."""
    i = first + tl.arange(0, BI * BK) // BK
    total = tl.zeros((BB, BI * BK), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BI * BK) % BK
        inside = (i < I) & (k < K)
        projected = _project(y, b * J + j, b < B, weight, (i % T * J + j) * K + k, inside, D, BD)
        total += projected * load(u, b * I * K, b < B, i * K + k, inside)
    return tl.sum(tl.reshape(total, (BB, BI, BK)), 2)


@triton.jit
def couple(
    u, weight, earlier, c, grad_s, grad_c, grad_logits, B, I,
    T: constexpr, J: constexpr, K: constexpr, D: constexpr,
    BB: constexpr, BI: constexpr, BK: constexpr, BD: constexpr, LEAKY: constexpr,
):  # fmt: skip
    """c[b,:,i] = softmax over j of vote[b,i,j,:] · earlier[b,j,:].

    With `grad_s`, it also writes the logits' gradient; `grad_c` is what the caller adds to c's.
    """
    b, rest = tile(tl.program_id(0).to(tl.int64), B, BB)
    first = rest * BI
    i = first + tl.arange(0, BI)
    highest = tl.full((BB, BI), 0.0 if LEAKY else float("-inf"), tl.float32)
    normaliser = tl.full((BB, BI), 1.0 if LEAKY else 0.0, tl.float32)
    mean_grad = tl.zeros((BB, BI), tl.float32)
    for j in range(J):
        rows = (b * J + j) * I
        logits = _agreement(u, weight, earlier, b, first, j, B, I, T, J, K, D, BB, BI, BK, BD)
        store(c, rows, b < B, i, i < I, logits, False)
        higher = tl.maximum(highest, logits)
        rescale, share = tl.exp(highest - higher), tl.exp(logits - higher)
        highest, normaliser = higher, normaliser * rescale + share
        if grad_s is not None:
            grad = _agreement(u, weight, grad_s, b, first, j, B, I, T, J, K, D, BB, BI, BK, BD)
            if grad_c is not None:
                grad += load(grad_c, rows, b < B, i, i < I)
            store(grad_logits, rows, b < B, i, i < I, grad, False)
            mean_grad = mean_grad * rescale + share * grad
    # A thread may now read what another thread of this program wrote.
    tl.debug_barrier()
    for j in range(J):
        rows = (b * J + j) * I
        coupling = tl.exp(load(c, rows, b < B, i, i < I) - highest) / normaliser
        store(c, rows, b < B, i, i < I, coupling, False)
        if grad_s is not None:
            centred = load(grad_logits, rows, b < B, i, i < I) - mean_grad / normaliser
            store(grad_logits, rows, b < B, i, i < I, coupling * centred, False)


@triton.jit
def _add_parts(parts, count, row, rows, d, D: constexpr, BP: constexpr):
    total = tl.zeros((BP, row.shape[0], d.shape[0]), tl.float32)
    inside = (row < rows)[None, :, None] & (d < D)[None, None, :]
    for start in range(0, count, BP):
        part = (start + tl.arange(0, BP)).to(tl.int64)[:, None, None]
        offsets = (part * rows + row[None, :, None]) * D + d[None, None, :]
        total += tl.load(parts + offsets, inside & (part < count), other=0.0)
    return tl.sum(total, 0)


@triton.jit
def squash(
    parts, bias, earlier, s, out, count, rows,
    J: constexpr, D: constexpr, BP: constexpr, BR: constexpr, BD: constexpr,
):  # fmt: skip
    """s = Σ parts + bias, and out = squash(s) + earlier. A row is one pair (b, j)."""
    row, d = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR), tl.arange(0, BD)
    total = _add_parts(parts, count, row, rows, d, D, BP)
    if bias is not None:
        total += load(bias, row % J * D, row < rows, d, d < D)
    store(s, row * D, row < rows, d, d < D, total, False)
    square = tl.sum(total * total, 1)[:, None]
    v = total * (tl.sqrt(square) / (1 + square))
    if earlier is not None:
        v += load(earlier, row * D, row < rows, d, d < D)
    store(out, row * D, row < rows, d, d < D, v, False)


@triton.jit
def squash_backward(
    parts, s, grad_s, count, rows, D: constexpr, BP: constexpr, BR: constexpr, BD: constexpr
):
    """The gradient of s, given that of squash(s) in parts."""
    row, d = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR), tl.arange(0, BD)
    grad = _add_parts(parts, count, row, rows, d, D, BP)
    total = load(s, row * D, row < rows, d, d < D)
    square = tl.sum(total * total, 1)[:, None]
    length = tl.sqrt(square)
    unit = total / tl.where(length > 0, length, 1.0)
    along = tl.sum(unit * grad, 1)[:, None] * (2 / (1 + square) - 1)
    grad = (grad + unit * along) * (length / (1 + square))
    store(grad_s, row * D, row < rows, d, d < D, grad, False)


@triton.jit
def input_gradient(
    weight, c, grad_s, grad_logits, earlier, grad_u, B, I, uniform,
    T: constexpr, J: constexpr, K: constexpr, D: constexpr,
    BB: constexpr, BQ: constexpr, BD: constexpr, ADD: constexpr,
):  # fmt: skip
    """One iteration's share of u's gradient. A vote's is c · grad_s + grad_logits · earlier."""
    b, rest = tile(tl.program_id(0).to(tl.int64), B, BB)
    q = rest * BQ + tl.arange(0, BQ)
    i = q // K
    total = tl.zeros((BB, BQ), tl.float32)
    for j in range(J):
        rows, weight_rows = b * J + j, (i % T * J + j) * K + q % K
        projected = _project(grad_s, rows, b < B, weight, weight_rows, i < I, D, BD)
        if c is None:
            total += projected * uniform
        else:
            total += projected * load(c, rows * I, b < B, i, i < I)
        if grad_logits is not None:
            projected = _project(earlier, rows, b < B, weight, weight_rows, i < I, D, BD)
            total += projected * load(grad_logits, rows * I, b < B, i, i < I)
    store(grad_u, b * I * K, b < B, q, i < I, total, ADD)


@triton.jit
def weight_gradient(
    u, c, grad_s, grad_logits, earlier, parts, B, P, span, uniform,
    T: constexpr, J: constexpr, K: constexpr, D: constexpr,
    BR: constexpr, BQ: constexpr, BD: constexpr, ADD: constexpr,
):  # fmt: skip
    """One iteration's share of the weight's gradient, each part over `span` rows.

    A row is one of the P uses of a matrix in one sample, so u is read as [B · P, T · K].
    """
    d, rest = tile(tl.program_id(0).to(tl.int64), D, BD)
    j = rest % J
    q, part = tile(rest // J, T * K, BQ)
    t = q // K
    total = tl.zeros((BQ, BD), tl.float32)
    for start in range(0, span, BR):
        row = part * span + start + tl.arange(0, BR)
        b = row // P
        capsules = load(u, q, t < T, row * T * K, b < B)
        coupling_rows = ((b * J + j) * P + row % P) * T
        if c is None:
            left = capsules * uniform
        else:
            left = capsules * load(c, t, t < T, coupling_rows, b < B)
        right = load(grad_s, (b * J + j) * D, b < B, d, d < D)
        total = tl.dot(left, right, total, input_precision="ieee")
        if grad_logits is not None:
            left = capsules * load(grad_logits, t, t < T, coupling_rows, b < B)
            right = load(earlier, (b * J + j) * D, b < B, d, d < D)
            total = tl.dot(left, right, total, input_precision="ieee")
    store(parts, (((part * T + t) * J + j) * K + q % K) * D, t < T, d, d < D, total, ADD)
