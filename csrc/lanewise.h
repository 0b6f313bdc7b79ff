// Small linear algebra with one sample in each lane. Both routings are written in these terms, so
// they need no sum across lanes and take any sizes.
#pragma once

#include "simd.h"

// A matrix of scalars: element (out, in) is at out · out_stride + in · in_stride.
struct Scalars {
  const float* data;
  Index out_stride, in_stride;
};

template <bool Add, int Outs>
INLINE void combine_block(Vec* out, Index out_stride, const Vec* in, Index in_stride, Index ins,
                          Scalars w) {
  Vec sums[Outs];
  UNROLL for (int o = 0; o < Outs; o++) sums[o] = Add ? out[o * out_stride] : Vec{};
  UNROLL_4 for (Index i = 0; i < ins; i++) {
    Vec x = in[i * in_stride];
    UNROLL for (int o = 0; o < Outs; o++) sums[o] += x * w.data[o * w.out_stride + i * w.in_stride];
  }
  UNROLL for (int o = 0; o < Outs; o++) out[o * out_stride] = sums[o];
}

// out[o] = Σ_i w(o, i) · in[i], or += with `Add`.
template <bool Add = false>
INLINE void combine(Vec* out, Index out_stride, Index outs, const Vec* in, Index in_stride,
                    Index ins, Scalars w) {
  auto from = [&](Index o) {
    return Scalars{w.data + o * w.out_stride, w.out_stride, w.in_stride};
  };
  Index o = 0;
  if constexpr (LANES == 16) {
    for (; o + 16 <= outs; o += 16)
      combine_block<Add, 16>(out + o * out_stride, out_stride, in, in_stride, ins, from(o));
  }
  for (; o + 8 <= outs; o += 8)
    combine_block<Add, 8>(out + o * out_stride, out_stride, in, in_stride, ins, from(o));
  for (; o + 4 <= outs; o += 4)
    combine_block<Add, 4>(out + o * out_stride, out_stride, in, in_stride, ins, from(o));
  for (; o < outs; o++)
    combine_block<Add, 1>(out + o * out_stride, out_stride, in, in_stride, ins, from(o));
}

// The one sum across samples that a weight's gradient needs:
// out[a][v] += Σ_sample lanewise[a][sample] · rows[sample][v], for rows of `vectors` vectors.
INLINE void add_outer_products(Vec* out, const Vec* lanewise, Index count, const Vec* rows,
                               Index vectors, Index samples) {
  for (Index v = 0; v < vectors; v++)
    combine<true>(out + v, vectors, count, rows + v, vectors, samples,
                  {(const float*)lanewise, LANES, 1});
}

INLINE Vec dot(const Vec* a, const Vec* b, Index count) {
  Vec sums[4] = {};
  Index i = 0;
  for (; i + 4 <= count; i += 4) UNROLL for (int n = 0; n < 4; n++) sums[n] += a[i + n] * b[i + n];
  for (; i < count; i++) sums[0] += a[i] * b[i];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// out += factor · in
INLINE void add_scaled(Vec* out, Vec factor, const Vec* in, Index count) {
  UNROLL_4 for (Index i = 0; i < count; i++) out[i] += factor * in[i];
}

// In place. `leaky` adds one more logit, fixed at 0.
INLINE void softmax(Vec* x, Index count, bool leaky = false) {
  Vec top = leaky ? Vec{} : x[0];
  for (Index i = 0; i < count; i++) top = at_least(x[i], top);
  Vec total = leaky ? Exponential(-top).value() : Vec{};
  for (Index i = 0; i < count; i++) total += x[i] = Exponential(x[i] - top).value();
  Vec scale = 1.f / total;
  for (Index i = 0; i < count; i++) x[i] *= scale;
}

// Turns the gradient of a softmax's result c into that of its logits, in place.
INLINE void softmax_backward(Vec* grad, const Vec* c, Index count) {
  Vec mean = dot(grad, c, count);
  for (Index i = 0; i < count; i++) grad[i] = c[i] * (grad[i] - mean);
}

// v = squash(s) for one capsule of `size` elements.
INLINE void squash(const Vec* s, Vec* v, Index size) {
  Vec square = dot(s, s, size), scale = sqrt(square) / (1.f + square);
  for (Index d = 0; d < size; d++) v[d] = s[d] * scale;
}

INLINE void squash_backward(const Vec* s, const Vec* grad_v, Vec* grad_s, Index size) {
  Vec square = dot(s, s, size), length = sqrt(square), shrink = 1.f / (1.f + square);
  Vec along = select((Bits)(length == 0.f), Vec{}, dot(s, grad_v, size) / length) *
              ((1.f - square) * shrink * shrink);
  for (Index d = 0; d < size; d++) grad_s[d] = grad_v[d] * (length * shrink) + s[d] * along;
}
