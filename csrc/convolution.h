// What the convolution kernels share. Maps are channels-last; weights are float32 in torch's
// layout.
#pragma once

#include "product.h"
#include "runtime.h"

enum Activation : Index { NONE, RELU, TANH };

// Filled in this order by ops/convolution/cpu.py.
struct Convolution {
  Index batch, height, width, groups, inputs, outputs;  // Channels are those of one group.
  Index kernel_h, kernel_w, stride_h, stride_w, top, left, out_h, out_w;
  Activation activation;
  Index tile_h, tile_w;  // The spectral form's transform sizes; 0 for the direct form.
  Index by_rows;         // How the spectral form divides its work; see spectral.h.

  Index taps() const { return kernel_h * kernel_w; }
  Index positions() const { return out_h * out_w; }
};

INLINE Vec activate(Activation activation, Vec z) {
  return activation == RELU ? relu(z) : activation == TANH ? tanh(z) : z;
}

// The gradient before the activation, from the output y and its gradient.
template <class T>
struct OutputGradient {
  Activation activation;
  const T *y, *grad_y;

  INLINE Vec read(Index at, Index count) const {
    Vec grad = load(grad_y + at, count);
    if (activation == NONE) return grad;
    Vec out = load(y + at, count);
    return activation == RELU ? select((Bits)(out <= 0.f), Vec{}, grad) : grad * (1.f - out * out);
  }
  INLINE void fetch(Index at) const {
    prefetch(grad_y + at);
    if (activation != NONE) prefetch(y + at);
  }
};

template <class T>
struct Forward {
  const T* x;
  const float *weight, *bias;
  T* y;
};

template <class T>
struct Gradients {
  const T* x;
  const float* weight;
  OutputGradient<T> output;
  T* grad_x;  // Null if it is not wanted.
  float *grad_weight, *grad_bias;
};

template <class T>
void few_rows_forward(const Convolution&, Forward<T>);
template <class T>
void direct_forward(const Convolution&, Forward<T>);
template <class T>
void direct_backward(const Convolution&, Gradients<T>);
template <class T>
void spectral_forward(const Convolution&, Forward<T>);
template <class T>
void spectral_backward(const Convolution&, Gradients<T>);

// offset(0), …, offset(count − 1)
template <class Offset>
const Index* table(Scratch& scratch, Index count, Offset offset) {
  Index* offsets = scratch.take<Index>(count);
  for (Index i = 0; i < count; i++) offsets[i] = offset(i);
  return offsets;
}

inline const Index* multiples(Scratch& scratch, Index count, Index step) {
  return table(scratch, count, [=](Index i) { return i * step; });
}
