# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN201, ANN202
"""The Triton kernels of dynamic routing. Importing this module imports Triton.

Every large sum in routing, forward and backward, is a derivative of one form,

    Σ c[b,j,i] · u[b,i,k] · weight[i,j,k,d] · y[b,j,d],

so each is a tiled matrix product in which the votes, u · weight, never appear. The index q runs
over the pairs (i, k), a row is a pair (b, j), and I = P · T. `transposed` is the weight as
[D, J, T, K]. `state[2t]` is iteration t's sum s, and `state[2t + 1]` is v⁰ + … + vᵗ.

Tensors are contiguous float32. Offsets are 64-bit, and the grid has one axis, because CUDA's other
two end at 65,535.
"""

import triton
import triton.language as tl
from triton.language import constexpr

# Triton would build a binary for each mix of integers that are 1, multiples of 16 or neither.
_COUNTS = "B P R t last slot steps count terms stored input_programs".split()  # noqa: SIM905
kernel = triton.jit(do_not_specialize=_COUNTS)


@triton.jit
def tile(program, size, BLOCK: constexpr):
    """Takes one axis out of a program's index: its positions on that axis, and the rest."""
    tiles = (size + BLOCK - 1) // BLOCK
    return program % tiles * BLOCK + tl.arange(0, BLOCK), program // tiles


@triton.jit
def load(pointer, rows, row_mask, columns, column_mask):
    mask = row_mask[:, None] & column_mask[None, :]
    return tl.load(pointer + rows[:, None] + columns[None, :], mask, other=0.0)


@triton.jit
def store(pointer, rows, row_mask, columns, column_mask, values):
    mask = row_mask[:, None] & column_mask[None, :]
    tl.store(pointer + rows[:, None] + columns[None, :], values, mask)


@triton.jit
def _project(
    y, transposed, b, j, B, columns, inside,
    T: constexpr, J: constexpr, K: constexpr, D: constexpr, BD: constexpr, PRECISION: constexpr,
):  # fmt: skip
    """Σ_d y[b,j,d] · weight[i,j,k,d] as a tile [b, q].

    A warp's lanes lie along q. In the weight's own layout they would share a memory bank.
    """
    total = tl.full((b.shape[0], columns.shape[0]), 0.0, tl.float32)
    for start in range(0, D, BD):
        d = start + tl.arange(0, BD)
        left = load(y, (b * J + j) * D, b < B, d, d < D)
        right = load(transposed, (d.to(tl.int64) * J + j) * T * K, d < D, columns, inside)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total


@triton.jit
def _sum_votes(
    u, weight, c, b, j, d, begin, end, B, I,
    T: constexpr, J: constexpr, K: constexpr, D: constexpr, BQ: constexpr, PRECISION: constexpr,
):  # fmt: skip
    """Σ c[b,j,i] · u[b,i,k] · weight[i,j,k,d] as a tile [b, d], for q from `begin` to `end`."""
    total = tl.full((b.shape[0], d.shape[0]), 0.0, tl.float32)
    for start in range(begin, end, BQ):
        q = start + tl.arange(0, BQ).to(tl.int64)
        i = q // K
        left = load(u, b * I * K, b < B, q, q < end)
        if c is not None:
            left *= load(c, (b * J + j) * I, b < B, i, q < end)
        right = load(weight, ((i % T * J + j) * K + q % K) * D, q < end, d, d < D)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total


@triton.jit
def _agreement(
    u, transposed, y, b, first, j, B, I,
    T: constexpr, J: constexpr, K: constexpr, D: constexpr,
    BI: constexpr, BK: constexpr, BD: constexpr, PRECISION: constexpr,
):  # fmt: skip
    """vote[b,i,j,:] · y[b,j,:] as a tile [b, i], for the capsules from `first` on."""
    i = first + tl.arange(0, BI * BK) // BK
    total = tl.full((b.shape[0], BI * BK), 0.0, tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BI * BK) % BK
        inside = (i < I) & (k < K)
        keys = _project(y, transposed, b, j, B, i % T * K + k, inside, T, J, K, D, BD, PRECISION)
        total += keys * load(u, b * I * K, b < B, i * K + k, inside)
    return tl.sum(tl.reshape(total, (b.shape[0], BI, BK)), 2)


@triton.jit
def _couple(
    u, transposed, earlier, c, grad_s, grad_c, grad_logits, b, first, B, I,
    T: constexpr, J: constexpr, K: constexpr, D: constexpr,
    BI: constexpr, BK: constexpr, BD: constexpr, LEAKY: constexpr, PRECISION: constexpr,
):  # fmt: skip
    """c[b,:,i] = softmax over j of vote[b,i,j,:] · earlier[b,j,:], for BI capsules.

    With `grad_s`, it also writes the logits' gradient; `grad_c` is what the caller adds to c's.
    """
    i = first + tl.arange(0, BI)
    highest = tl.full((b.shape[0], BI), 0.0 if LEAKY else float("-inf"), tl.float32)
    normaliser = tl.full((b.shape[0], BI), 1.0 if LEAKY else 0.0, tl.float32)
    mean_grad = tl.full((b.shape[0], BI), 0.0, tl.float32)
    for j in range(J):
        rows = (b * J + j) * I
        logits = _agreement(
            u, transposed, earlier, b, first, j, B, I, T, J, K, D, BI, BK, BD, PRECISION
        )
        store(c, rows, b < B, i, i < I, logits)
        higher = tl.maximum(highest, logits)
        rescale, share = tl.exp(highest - higher), tl.exp(logits - higher)
        highest, normaliser = higher, normaliser * rescale + share
        if grad_s is not None:
            grad = _agreement(
                u, transposed, grad_s, b, first, j, B, I, T, J, K, D, BI, BK, BD, PRECISION
            )
            if grad_c is not None:
                grad += load(grad_c, rows, b < B, i, i < I)
            store(grad_logits, rows, b < B, i, i < I, grad)
            mean_grad = mean_grad * rescale + share * grad
    # A thread may now read what another thread of this program wrote.
    tl.debug_barrier()
    for j in range(J):
        rows = (b * J + j) * I
        coupling = tl.exp(load(c, rows, b < B, i, i < I) - highest) / normaliser
        store(c, rows, b < B, i, i < I, coupling)
        if grad_s is not None:
            centred = load(grad_logits, rows, b < B, i, i < I) - mean_grad / normaliser
            store(grad_logits, rows, b < B, i, i < I, coupling * centred)


@triton.jit
def _add_parts(parts, count, row, inside, size, d, D: constexpr, BP: constexpr):
    total = tl.full((BP, row.shape[0], d.shape[0]), 0.0, tl.float32)
    mask = inside[None, :, None] & (d < D)[None, None, :]
    for start in range(0, count, BP):
        part = (start + tl.arange(0, BP)).to(tl.int64)[:, None, None]
        offsets = part * size + row[None, :, None] * D + d[None, None, :]
        total += tl.load(parts + offsets, mask & (part < count), other=0.0)
    return tl.sum(total, 0)


@triton.jit
def _squash(
    parts, bias, s, count, row, inside, size, d, J: constexpr, D: constexpr, BP: constexpr
):  # fmt: skip
    """Writes s = Σ parts + bias, and returns squash(s)."""
    total = _add_parts(parts, count, row, inside, size, d, D, BP)
    if bias is not None:
        total += load(bias, row % J * D, inside, d, d < D)
    store(s, row * D, inside, d, d < D, total)
    square = tl.sum(total * total, 1)[:, None]
    return total * (tl.sqrt(square) / (1 + square))


@triton.jit
def _squash_backward(parts, s, grad_s, count, row, inside, size, d, D: constexpr, BP: constexpr):
    """Writes the gradient of s, given that of squash(s) in parts."""
    grad = _add_parts(parts, count, row, inside, size, d, D, BP)
    total = load(s, row * D, inside, d, d < D)
    square = tl.sum(total * total, 1)[:, None]
    length = tl.sqrt(square)
    unit = total / tl.where(length > 0, length, 1.0)
    along = tl.sum(unit * grad, 1)[:, None] * (2 / (1 + square) - 1)
    store(grad_s, row * D, inside, d, d < D, (grad + unit * along) * (length / (1 + square)))


@kernel
def sum_uniformly(
    u, weight, parts, B, P, steps, uniform,
    T: constexpr, J: constexpr, K: constexpr, D: constexpr,
    BB: constexpr, BQ: constexpr, BD: constexpr, PRECISION: constexpr,
):  # fmt: skip
    """The first iteration's sums, each part over `steps` tiles of q."""
    I = P.to(tl.int64) * T
    d, rest = tile(tl.program_id(0).to(tl.int64), D, BD)
    b, rest = tile(rest, B, BB)
    j, part = rest % J, rest // J
    begin = part * steps * BQ
    end = tl.minimum((part + 1) * steps * BQ, I * K)
    total = _sum_votes(u, weight, None, b, j, d, begin, end, B, I, T, J, K, D, BQ, PRECISION)
    store(parts, ((part * B + b) * J + j) * D, b < B, d, d < D, total * uniform)


@kernel
def iterate(
    u, weight, transposed, bias, first_parts, state, couplings, parts,
    B, P, t, slot, steps, count,
    T: constexpr, J: constexpr, K: constexpr, D: constexpr,
    BB: constexpr, BI: constexpr, BK: constexpr, BQ: constexpr, BD: constexpr,
    BP: constexpr, BR: constexpr, WHOLE: constexpr, LEAKY: constexpr, PRECISION: constexpr,
):  # fmt: skip
    """Iteration t: its couplings, and its sums in parts over `steps` tiles of capsules each.

    Given a `count` of the first iteration's parts, it squashes those first. Programs that share
    samples then write the same values, and each reads back what it has written itself.
    """
    I, size, program = P.to(tl.int64) * T, B.to(tl.int64) * J * D, tl.program_id(0).to(tl.int64)
    b, part = tile(program, B, BB)
    if count > 0:
        lowest = program % ((B + BB - 1) // BB) * BB
        last_row, whole = tl.minimum(lowest + BB, B) * J, tl.arange(0, WHOLE)
        for first_row in range(lowest * J, last_row, BR):
            row = first_row + tl.arange(0, BR).to(tl.int64)
            v = _squash(first_parts, bias, state, count, row, row < last_row, size, whole, J, D, BP)
            store(state + size, row * D, row < last_row, whole, whole < D, v)
    tl.debug_barrier()
    earlier, c = state + (2 * t.to(tl.int64) - 1) * size, couplings + I * J * B * slot
    begin, end = part * steps * BI, tl.minimum((part + 1) * steps * BI, I)
    for first in range(begin, end, BI):
        _couple(
            u, transposed, earlier, c, None, None, None, b, first, B, I,
            T, J, K, D, BI, BK, BD, LEAKY, PRECISION,
        )  # fmt: skip
    tl.debug_barrier()
    for j in range(J):
        for start in range(0, D, BD):
            d = start + tl.arange(0, BD)
            total = _sum_votes(
                u, weight, c, b, j, d, begin * K, end * K, B, I, T, J, K, D, BQ, PRECISION
            )
            store(parts + part * size, (b * J + j) * D, b < B, d, d < D, total)


@kernel
def squash(
    parts, bias, state, out, B, t, last, count,
    J: constexpr, D: constexpr, BP: constexpr, BR: constexpr, WHOLE: constexpr,
):  # fmt: skip
    """Ends iteration t: its output goes to the running total or, if it is the last, to `out`."""
    row, d = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR), tl.arange(0, WHOLE)
    inside, size = row < B.to(tl.int64) * J, B.to(tl.int64) * J * D
    s = state + size * 2 * t
    v = _squash(parts, bias, s, count, row, inside, size, d, J, D, BP)
    if t == last:
        store(out, row * D, inside, d, d < D, v)
    else:
        earlier = load(s - size, row * D, inside & (t > 0), d, d < D)
        store(s + size, row * D, inside, d, d < D, earlier + v)


@kernel
def iterate_backward(
    u, weight, transposed, state, grad_v, grad_couplings, grad_sums, factors, parts,
    B, P, t, last, steps,
    T: constexpr, J: constexpr, K: constexpr, D: constexpr,
    BB: constexpr, BI: constexpr, BK: constexpr, BQ: constexpr, BD: constexpr, BR: constexpr,
    WHOLE: constexpr, LEAKY: constexpr, DETACH: constexpr, PRECISION: constexpr,
):  # fmt: skip
    """Iteration t's couplings and its logits' gradient, which go to `factors`, last first.

    It adds to `parts` the gradient of the earlier outputs. In the last iteration it first
    takes `grad_v` through the squash, as `iterate` does for the first.
    """
    I, size, program = P.to(tl.int64) * T, B.to(tl.int64) * J * D, tl.program_id(0).to(tl.int64)
    b, part = tile(program, B, BB)
    s, grad_s = state + size * 2 * t, grad_sums + size * (last - t)
    if t == last:
        lowest = program % ((B + BB - 1) // BB) * BB
        last_row, whole = tl.minimum(lowest + BB, B) * J, tl.arange(0, WHOLE)
        for first_row in range(lowest * J, last_row, BR):
            row = first_row + tl.arange(0, BR).to(tl.int64)
            _squash_backward(grad_v, s, grad_s, 1, row, row < last_row, size, whole, D, 1)
    tl.debug_barrier()
    c = factors + I * J * B * 2 * (last - t)
    grad_logits = c + I * J * B
    begin, end = part * steps * BI, tl.minimum((part + 1) * steps * BI, I)
    for first in range(begin, end, BI):
        _couple(
            u, transposed, s - size, c, None if DETACH else grad_s,
            None if grad_couplings is None else grad_couplings + I * J * B * t, grad_logits,
            b, first, B, I, T, J, K, D, BI, BK, BD, LEAKY, PRECISION,
        )  # fmt: skip
    if not DETACH:
        tl.debug_barrier()
        for j in range(J):
            for start in range(0, D, BD):
                d, rows = start + tl.arange(0, BD), part * size + (b * J + j) * D
                total = _sum_votes(
                    u, weight, grad_logits, b, j, d, begin * K, end * K, B, I,
                    T, J, K, D, BQ, PRECISION,
                )  # fmt: skip
                total += load(parts, rows, (b < B) & (t < last), d, d < D)
                store(parts, rows, b < B, d, d < D, total)


@kernel
def squash_backward(
    parts, state, grad_sums, B, t, last, count,
    J: constexpr, D: constexpr, BP: constexpr, BR: constexpr, WHOLE: constexpr,
):  # fmt: skip
    """The gradient of iteration t's s, which goes to `grad_sums`, last first."""
    row, d = tl.program_id(0).to(tl.int64) * BR + tl.arange(0, BR), tl.arange(0, WHOLE)
    inside, size = row < B.to(tl.int64) * J, B.to(tl.int64) * J * D
    s, grad_s = state + size * 2 * t, grad_sums + size * (last - t)
    _squash_backward(parts, s, grad_s, count, row, inside, size, d, D, BP)


@triton.jit
def _direction(state, grad_sums, n, last, size):
    """What `factors[n]` multiplies: c goes with s's gradient, the logits' with the total."""
    return tl.where(n % 2 == 0, grad_sums + size * (n // 2), state + size * (last - n + last))


@kernel
def gradients(
    u, transposed, state, grad_sums, factors, grad_u, parts,
    B, P, last, terms, stored, input_programs, steps, uniform,
    T: constexpr, J: constexpr, K: constexpr, D: constexpr,
    BB: constexpr, BQ: constexpr, BW: constexpr, BD: constexpr, PRECISION: constexpr,
):  # fmt: skip
    """u's gradient in the first programs; in the others the weight's, in parts of `steps` tiles.

    A vote's gradient is Σ_n factors[n,b,j,i] · direction[n,b,j,:] over all iterations. The factor
    after the `stored` ones is the first iteration's uniform coupling.
    """
    I, size, program = P.to(tl.int64) * T, B.to(tl.int64) * J * D, tl.program_id(0).to(tl.int64)
    if program < input_programs:
        b, rest = tile(program, B, BB)
        q = rest * BQ + tl.arange(0, BQ)
        i, columns = q // K, q % (T * K)
        total = tl.full((BB, BQ), 0.0, tl.float32)
        for n in range(terms):
            y, factor = _direction(state, grad_sums, n, last, size), factors + I * J * B * n
            for j in range(J):
                keys = _project(y, transposed, b, j, B, columns, i < I, T, J, K, D, BD, PRECISION)
                c = load(factor, (b * J + j) * I, (b < B) & (n < stored), i, i < I)
                total += keys * tl.where(n < stored, c, uniform)
        store(grad_u, b * I * K, b < B, q, i < I, total)
    else:
        _weight_gradient(
            u, state, grad_sums, factors, parts, program - input_programs,
            B, P, last, terms, stored, steps, uniform, T, J, K, D, BB, BW, BD, PRECISION,
        )  # fmt: skip


@triton.jit
def _weight_gradient(
    u, state, grad_sums, factors, parts, program, B, P, last, terms, stored, steps, uniform,
    T: constexpr, J: constexpr, K: constexpr, D: constexpr,
    BB: constexpr, BW: constexpr, BD: constexpr, PRECISION: constexpr,
):  # fmt: skip
    """It sums over the P uses of a matrix in each sample, so u is read as [B · P, T · K]."""
    uses, size = B.to(tl.int64) * P, B.to(tl.int64) * J * D
    d, rest = tile(program, D, BD)
    j = rest % J
    q, part = tile(rest // J, T * K, BW)
    t, end = q // K, tl.minimum((part + 1) * steps * BB, uses)
    total = tl.full((BW, BD), 0.0, tl.float32)
    for n in range(terms):
        y, factor = _direction(state, grad_sums, n, last, size), factors + uses * T * J * n
        for start in range(part * steps * BB, end, BB):
            use = start + tl.arange(0, BB).to(tl.int64)
            row, inside = use // P * J + j, use < end
            c = load(factor, t, t < T, (row * P + use % P) * T, inside & (n < stored))
            left = load(u, q, t < T, use * T * K, inside) * tl.where(n < stored, c, uniform)
            right = load(y, row * D, inside, d, d < D)
            total = tl.dot(left, right, total, input_precision=PRECISION)
    store(parts, (((part * T + t) * J + j) * K + q % K) * D, t < T, d, d < D, total)
