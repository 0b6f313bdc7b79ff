// The matrix product under every convolution, for float32 and bfloat16 alike.
#pragma once

#include "matrix_unit.h"

constexpr Index MOST_ROWS = 8;

template <class T>
constexpr bool ON_MATRIX_UNIT = HAS_MATRIX_UNIT && PER_WORD<T> == 2;

// Rows that are best multiplied together before they are written out.
template <class T>
constexpr Index STRIP_ROWS = ON_MATRIX_UNIT<T> ? 32 : 24;

template <class T>
INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
  if constexpr (PER_WORD<T> == 1) {
    return sum + a * b;
  } else {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    sum += (Vec)((Bits)a << 16) * (Vec)((Bits)b << 16);
    return sum + (Vec)((Bits)a & 0xffff0000) * (Vec)((Bits)b & 0xffff0000);
#endif
  }
}

template <class T, int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const Left& left, const Index* offsets,
                                             const Vec* panel, const Result& result, Vec* out,
                                             const char* next_left, const char* next_panel) {
  const char* rows[Rows];
  Vec sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; r++) {
    rows[r] = opaque((const char*)left.base + offsets[r]);
    UNROLL for (int v = 0; v < Vectors; v++) sums[r][v] = Vec{};
  }
  Vec* row = out;
  UNROLL for (int r = 0; r < Rows; r++, row = opaque(row + result.stride))
      UNROLL for (int v = 0; v < Vectors; v++) __builtin_prefetch(row + v);
  const Index *step = left.steps, *end = step + left.depth;
  do {
    Vec right[Vectors];
    UNROLL for (int v = 0; v < Vectors; v++) right[v] = panel[v];
    prefetch(next_left), prefetch(next_panel);
    UNROLL for (int r = 0; r < Rows; r++) {
      uint32_t word;
      std::memcpy(&word, rows[r] + *step, 4);
      UNROLL for (int v = 0; v < Vectors; v++) sums[r][v] =
          multiply_add<T>(sums[r][v], (Vec)(word + Bits{}), right[v]);
    }
    panel += Vectors, next_left += 4 * Rows, next_panel += sizeof(Vec);
  } while (++step < end);
  const Index stride = result.stride;
  row = opaque(out);
  if (result.add) {
    UNROLL for (int r = 0; r < Rows; r++, row = opaque(row + stride))
        UNROLL for (int v = 0; v < Vectors; v++) row[v] += sums[r][v];
  } else {
    UNROLL for (int r = 0; r < Rows; r++, row = opaque(row + stride))
        UNROLL for (int v = 0; v < Vectors; v++) row[v] = sums[r][v];
  }
}

template <class T, int Vectors>
void multiply_rows(const Left& left, Index begin, Index end, const Vec* panel, Result result,
                   Upcoming ahead) {
  constexpr int Rows = Vectors == 1 || (LANES == 16 && Vectors < 4) ? MOST_ROWS : 6;
  auto tile = [&](auto kernel, Index r) {
    // Each of the first tiles fetches one of the next panel's `Vectors` parts.
    const Index part = (r - begin) / Rows;
    const void* next_left =
        ahead.left ? (const float*)ahead.left + (r - begin) * left.depth : (const void*)panel;
    const Vec* next_panel =
        ahead.panel && part < Vectors ? (const Vec*)ahead.panel + part * left.depth : panel;
    kernel(left, left.rows + r, panel, result, result.data + (r - begin) * result.stride,
           (const char*)next_left, (const char*)next_panel);
  };
  Index r = begin;
  // A tile of two rows has too few sums to hide their latency, so eight rows are two fours.
  for (; r + Rows <= end && (Rows == 8 || end - r != 8); r += Rows)
    tile(multiply_tile<T, Rows, Vectors>, r);
  for (; r + 4 <= end; r += 4) tile(multiply_tile<T, 4, Vectors>, r);
  for (; r + 2 <= end; r += 2) tile(multiply_tile<T, 2, Vectors>, r);
  if (r < end) tile(multiply_tile<T, 1, Vectors>, r);
}

// result[r − begin][v] = Σ_k left(r, k) · panel[k][v] for rows begin … end − 1.
template <class T>
void multiply(const Left& left, Index begin, Index end, const Vec* panel, Index vectors,
              Result result, Upcoming ahead = {}) {
  if constexpr (ON_MATRIX_UNIT<T>)
    return multiply_on_matrix_unit(left, begin, end, panel, vectors, result, ahead);
  if constexpr (MOST_VECTORS == 4) {
    if (vectors == 4) return multiply_rows<T, 4>(left, begin, end, panel, result, ahead);
    if (vectors == 3) return multiply_rows<T, 3>(left, begin, end, panel, result, ahead);
  }
  if (vectors == 2) return multiply_rows<T, 2>(left, begin, end, panel, result, ahead);
  multiply_rows<T, 1>(left, begin, end, panel, result, ahead);
}
