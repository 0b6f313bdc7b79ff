// The entry points of both convolution algorithms. The reference is ops/convolution/reference.py.
#include "convolution.h"

EXPORT int convolution_forward(const Convolution* c, const void* x, const float* weight,
                               const float* bias, void* y, Index is_bf16) {
  return guarded(is_bf16, [&](auto type) {
    using T = decltype(type);
    (c->tile_h ? spectral_forward<T> : direct_forward<T>)(*c, {(const T*)x, weight, bias, (T*)y});
  });
}

EXPORT int convolution_backward(const Convolution* c, const void* x, const float* weight,
                                const void* y, const void* grad_y, void* grad_x, float* grad_weight,
                                float* grad_bias, Index is_bf16) {
  return guarded(is_bf16, [&](auto type) {
    using T = decltype(type);
    Gradients<T> tensors{(const T*)x, weight,      {c->activation, (const T*)y, (const T*)grad_y},
                         (T*)grad_x,  grad_weight, grad_bias};
    (c->tile_h ? spectral_backward<T> : direct_backward<T>)(*c, tensors);
  });
}
