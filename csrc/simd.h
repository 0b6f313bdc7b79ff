// Vectors of floats, written once with vector extensions and compiled for each instruction set.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX512F__)
#include <immintrin.h>
#endif

#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE inline ALWAYS_INLINE
#define UNROLL _Pragma("GCC unroll 32")
#define UNROLL_4 _Pragma("GCC unroll 4")

using Index = int64_t;

#if defined(__AVX512F__)
constexpr Index LANES = 16;
#elif defined(__AVX2__)
constexpr Index LANES = 8;
#else
constexpr Index LANES = 4;
#endif

typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t HalfBits __attribute__((vector_size(2 * LANES)));

// A bfloat16: the upper half of a float.
struct BF16 {
  uint16_t bits;
};

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE Vec select(Bits mask, Vec yes, Vec no) {
  return (Vec)((mask & (Bits)yes) | (~mask & (Bits)no));
}

// These keep a NaN in their first argument, so that a diverging network is noticed.
INLINE Vec at_least(Vec x, Vec floor) { return select((Bits)(x < floor), floor, x); }
INLINE Vec relu(Vec x) { return at_least(x, Vec{}); }

INLINE Vec sqrt(Vec x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#else
  UNROLL for (Index lane = 0; lane < LANES; lane++) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// The nearest bfloat16 of each lane, in the lane's upper half.
INLINE Bits round_to_bf16(Vec x) {
  Bits bits = (Bits)x;
  Bits nearest = bits + 0x7fff + ((bits >> 16) & 1);
  return (Bits)select((Bits)(x == x), (Vec)nearest, (Vec)(bits | 0x400000)) & 0xffff0000;
}

// Loads and stores touch only the first `count` elements; lanes past them load as zero.
#if defined(__AVX512F__)
INLINE __mmask16 first(Index count) { return count >= LANES ? 0xffff : (1u << count) - 1; }
INLINE Vec load(const float* from, Index count = LANES) {
  return _mm512_maskz_loadu_ps(first(count), from);
}
INLINE void store(float* to, Vec x, Index count = LANES) {
  if (count >= LANES)
    _mm512_storeu_ps(to, x);  // A masked store is slower on some processors.
  else
    _mm512_mask_storeu_ps(to, first(count), x);
}
INLINE Vec load(const BF16* from, Index count = LANES) {
  return (
      Vec)((Bits)_mm512_maskz_cvtepu16_epi32(0xffff, _mm256_maskz_loadu_epi16(first(count), from))
           << 16);
}
INLINE void store(BF16* to, Vec x, Index count = LANES) {
#if defined(__AVX512BF16__)
  __m256i halves = (__m256i)_mm512_cvtneps_pbh(x);
#else
  __m256i halves = (__m256i) __builtin_convertvector(round_to_bf16(x) >> 16, HalfBits);
#endif
  if (count >= LANES)
    _mm256_storeu_si256((__m256i*)to, halves);
  else
    _mm256_mask_storeu_epi16(to, first(count), halves);
}
#else
template <class V, class T>
INLINE V read_lanes(const T* from, Index count) {
  V x{};
  if (count >= LANES)
    std::memcpy(&x, from, sizeof x);
  else
    std::memcpy(&x, from, count * sizeof(T));
  return x;
}
template <class V, class T>
INLINE void write_lanes(T* to, V x, Index count) {
  if (count >= LANES)
    std::memcpy(to, &x, sizeof x);
  else
    std::memcpy(to, &x, count * sizeof(T));
}
INLINE Vec load(const float* from, Index count = LANES) { return read_lanes<Vec>(from, count); }
INLINE void store(float* to, Vec x, Index count = LANES) { write_lanes(to, x, count); }
INLINE Vec load(const BF16* from, Index count = LANES) {
  return (Vec)(__builtin_convertvector(read_lanes<HalfBits>(from, count), Bits) << 16);
}
INLINE void store(BF16* to, Vec x, Index count = LANES) {
  write_lanes(to, __builtin_convertvector(round_to_bf16(x) >> 16, HalfBits), count);
}
#endif

// exp(x) − 1 for x ≤ 0, and exp(x): x = n·ln 2 + r, with a Taylor polynomial in |r| ≤ ln 2 / 2.
struct Exponential {
  Vec power, rest;  // 2ⁿ and exp(r) − 1
  INLINE explicit Exponential(Vec x) {
    x = at_least(x, splat(-60.f));     // Far below rounding, and products of results stay normal.
    const float rounder = 12582912.f;  // 1.5·2²³: adding it leaves an integer in the low bits.
    Vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    Vec r = (x - n * 0.693359375f) + n * 2.12194440e-4f;
    Vec p = r * (1.f / 5040) + 1.f / 720;
    p = (((p * r + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f;
    rest = p * r * r + r;
    power = (Vec)(((Bits)shifted + 127) << 23);
  }
  INLINE Vec value() const { return power * rest + power; }
  INLINE Vec minus_one() const { return power * rest + (power - 1.f); }
};

INLINE Vec tanh(Vec x) {
  Bits sign = (Bits)x & 0x80000000;
  Vec e = Exponential((Vec)((Bits)x | 0x80000000) * 2.f).minus_one();
  return (Vec)(((Bits)(e / (e + 2.f)) & 0x7fffffff) | sign);
}

// Alternates the lanes of a and b, from lane `From` of each.
template <Index From, size_t... Lane>
INLINE Vec zip(Vec a, Vec b, std::index_sequence<Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (From + Lane / 2 + Lane % 2 * LANES)...);
#else
  return __builtin_shuffle(a, b, Bits{(From + Lane / 2 + Lane % 2 * LANES)...});
#endif
}

INLINE void transpose_block(Vec (&block)[LANES]) {
  constexpr auto lanes = std::make_index_sequence<LANES>();
  UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++) {
    Vec next[LANES];
    UNROLL for (Index i = 0; i < LANES / 2; i++) {
      next[2 * i] = zip<0>(block[i], block[i + LANES / 2], lanes);
      next[2 * i + 1] = zip<LANES / 2>(block[i], block[i + LANES / 2], lanes);
    }
    UNROLL for (Index i = 0; i < LANES; i++) block[i] = next[i];
  }
}

// Lane n is the sum of from[n]'s lanes, for up to LANES vectors. Each round halves their number.
INLINE Vec sum_lanes(const Vec* from, Index count) {
  constexpr auto lanes = std::make_index_sequence<LANES>();
  Vec block[LANES];
  UNROLL for (Index n = 0; n < LANES; n++) block[n] = n < count ? from[n] : Vec{};
  UNROLL for (int round = 1; round <= __builtin_ctz(LANES); round++) {
    const Index half = LANES >> round;
    UNROLL for (Index n = 0; n < half; n++) block[n] =
        zip<0>(block[n], block[n + half], lanes) + zip<LANES / 2>(block[n], block[n + half], lanes);
  }
  return block[0];
}

// to[column][row] = from[row · stride + column] for up to LANES rows; other lanes become zero.
template <class T>
void rows_to_lanes(const T* from, Index stride, Index rows, Index columns, Vec* to) {
  for (Index start = 0; start < columns; start += LANES) {
    Index count = columns - start;
    Vec block[LANES];
    UNROLL for (Index i = 0; i < LANES; i++) block[i] =
        i < rows ? load(from + i * stride + start, count) : Vec{};
    transpose_block(block);
    UNROLL for (Index i = 0; i < LANES; i++) if (i < count) to[start + i] = block[i];
  }
}

// The reverse: to[row · stride + column] = from[column][row], or += with `Add`.
template <bool Add = false, class T>
void lanes_to_rows(const Vec* from, Index columns, T* to, Index stride, Index rows) {
  for (Index start = 0; start < columns; start += LANES) {
    Index count = columns - start;
    Vec block[LANES];
    UNROLL for (Index i = 0; i < LANES; i++) block[i] = i < count ? from[start + i] : Vec{};
    transpose_block(block);
    UNROLL for (Index i = 0; i < LANES; i++) if (i < rows) {
      T* row = to + i * stride + start;
      store(row, Add ? block[i] + load(row, count) : block[i], count);
    }
  }
}

template <class T>
INLINE void zero(T* to, Index count) {
  std::memset((void*)to, 0, count * sizeof(T));
}

// Starts fetching memory into the second-level cache, for strides that the processor cannot guess.
// An address past a buffer's end is harmless.
template <class T>
INLINE void prefetch(const T* from, Index count = 1) {
  for (Index byte = 0; byte < count * Index(sizeof(T)); byte += 64)
    __builtin_prefetch((const char*)from + byte, 0, 2);
}
