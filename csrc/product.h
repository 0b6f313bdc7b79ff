// The matrix product under every convolution, for float32 and bfloat16 alike.
//
// Operands are made of 32-bit words: one float, or two bfloat16 that are neighbours in the sum. The
// left operand is read in place, a word at a time, through a table of offsets; so a convolution's
// patches are never built. The right operand is a packed panel [depth][vectors]. Sums are float32.
#pragma once

#include "simd.h"

template <class T>
constexpr Index PER_WORD = 4 / sizeof(T);

constexpr Index MOST_VECTORS = LANES == 16 ? 4 : 2;  // The widest panel that fits the registers.
constexpr Index MOST_ROWS = 8;

// A vector of words from PER_WORD<T> vectors of values.
template <class T>
INLINE Vec pack(const Vec* values) {
  if constexpr (PER_WORD<T> == 1) {
    return values[0];
  } else {
#if defined(__AVX512BF16__)
    const Bits lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    __m512i halves = (__m512i)_mm512_cvtne2ps_pbh(values[1], values[0]);
    return (Vec)_mm512_permutexvar_epi16((__m512i)(lane | (lane + 16) << 16), halves);
#else
    return (Vec)(round_to_bf16(values[0]) >> 16 | round_to_bf16(values[1]));
#endif
  }
}

// The same from value(0), …, value(PER_WORD<T> − 1).
template <class T, class Value>
INLINE Vec pack_each(Value value) {
  Vec values[PER_WORD<T>];
  UNROLL for (Index p = 0; p < PER_WORD<T>; p++) values[p] = value(p);
  return pack<T>(values);
}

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

// Word k of row r lies at base + rows[r] + steps[k]; both tables are in bytes.
struct Left {
  const void* base;
  const Index *rows, *steps;
  Index depth;  // At least 1.
};

struct Result {
  Vec* data;
  Index stride;
  bool add = false;
};

// Hides a pointer's value, or the compiler works out every address ahead and spills them.
template <class T>
INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

template <class T, int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const Left& left, const Index* offsets,
                                             const Vec* panel, const Result& result, Vec* out,
                                             const char* ahead) {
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
    prefetch(ahead);
    UNROLL for (int r = 0; r < Rows; r++) {
      uint32_t word;
      std::memcpy(&word, rows[r] + *step, 4);
      UNROLL for (int v = 0; v < Vectors; v++) sums[r][v] =
          multiply_add<T>(sums[r][v], (Vec)(word + Bits{}), right[v]);
    }
    panel += Vectors, ahead += 4 * Rows;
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
                   const void* ahead) {
  constexpr int Rows = Vectors == 1 || (LANES == 16 && Vectors < 4) ? MOST_ROWS : 6;
  auto tile = [&](auto kernel, Index r) {
    const char* next =
        ahead ? (const char*)ahead + (r - begin) * left.depth * 4 : (const char*)panel;
    kernel(left, left.rows + r, panel, result, result.data + (r - begin) * result.stride, next);
  };
  Index r = begin;
  // A tile of two rows has too few sums to hide their latency, so eight rows are two fours.
  for (; r + Rows <= end && (Rows == 8 || end - r != 8); r += Rows)
    tile(multiply_tile<T, Rows, Vectors>, r);
  for (; r + 4 <= end; r += 4) tile(multiply_tile<T, 4, Vectors>, r);
  for (; r + 2 <= end; r += 2) tile(multiply_tile<T, 2, Vectors>, r);
  if (r < end) tile(multiply_tile<T, 1, Vectors>, r);
}

// result[r − begin][v] = Σ_k left(r, k) · panel[k][v] for rows begin … end − 1. If the next call's
// left operand is one dense block of the same size, passing it as `ahead` fetches it meanwhile.
template <class T>
void multiply(const Left& left, Index begin, Index end, const Vec* panel, Index vectors,
              Result result, const void* ahead = nullptr) {
  if constexpr (MOST_VECTORS == 4) {
    if (vectors == 4) return multiply_rows<T, 4>(left, begin, end, panel, result, ahead);
    if (vectors == 3) return multiply_rows<T, 3>(left, begin, end, panel, result, ahead);
  }
  if (vectors == 2) return multiply_rows<T, 2>(left, begin, end, panel, result, ahead);
  multiply_rows<T, 1>(left, begin, end, panel, result, ahead);
}

// A right operand of any width, stored as panels.
struct Panels {
  static constexpr Index width = MOST_VECTORS;
  Index vectors, depth;

  Index count() const { return ceil_div(vectors, width); }
  Index size() const { return vectors * depth; }
  Index start(Index panel) const { return panel * width * depth; }
  Index width_of(Index panel) const { return std::min(width, vectors - panel * width); }
  // Vector v of step k lies at first(v) + k · stride(v).
  Index first(Index v) const { return start(v / width) + v % width; }
  Index stride(Index v) const { return width_of(v / width); }
};
