// The operands of the matrix product in product.h.
//
// Operands are made of 32-bit words: one float, or two bfloat16 that are neighbours in the sum. The
// left operand is read in place, a word at a time, through a table of offsets; so a convolution's
// patches are never built. The right operand is a packed panel [depth][vectors]. Sums are float32.
#pragma once

#include "simd.h"

template <class T>
constexpr Index PER_WORD = 4 / sizeof(T);

constexpr Index MOST_VECTORS = LANES == 16 ? 4 : 2;  // The widest panel that fits the registers.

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

// Word k of row r lies at base + rows[r] + steps[k]; both tables are in bytes.
struct Left {
  const void* base;
  const Index *rows, *steps;
  Index depth;                 // At least 1.
  bool rows_are_runs = false;  // Neighbours in memory are mostly neighbouring rows, not steps.
};

struct Result {
  Vec* data;
  Index stride;
  bool add = false;
};

// The next product's operands, if they are dense blocks as large as this one's, to fetch meanwhile.
struct Upcoming {
  const void *left = nullptr, *panel = nullptr;
};

// Hides a pointer's value, or the compiler works out every address ahead and spills them.
template <class T>
INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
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
