// One iteration of dynamic routing with shared matrices. The reference is `pool` in
// ops/dynamic/factorised.py. Each lane holds one position, and a sample's keys are broadcast.
#include "lanewise.h"
#include "runtime.h"

namespace {

constexpr Index TILE = 8;  // Vectors of positions whose couplings are held at a time.

// The paper's capsule size gets code of its own, whose short loops the compiler can unroll.
struct AnySize {
  Index K;
};
struct PaperSize {
  static constexpr Index K = 8;
};
template <class Body>
int guarded_with_size(Index K, Body body) {
  return guarded([&] { K == PaperSize::K ? body(PaperSize{}) : body(AnySize{K}); });
}

// out[k] += Σ_n factors[n · stride] · x[n][k], for `Count` of a capsule's K elements.
template <int Count>
INLINE void add_products(Vec* out, const Vec* factors, Index stride, const Vec* x, Index K,
                         Index vectors) {
  Vec sums[Count];
  UNROLL for (int k = 0; k < Count; k++) sums[k] = out[k];
  for (Index n = 0; n < vectors; n++)
    UNROLL for (int k = 0; k < Count; k++) sums[k] += factors[n * stride] * x[n * K + k];
  UNROLL for (int k = 0; k < Count; k++) out[k] = sums[k];
}

// A vector of one sample's positions, all of one matrix.
struct Positions {
  Index first, count;  // Where the first lies in [B,P,T], and how many lanes are filled.
  Index keys;          // Where their keys lie in [B,T,J,K].
};

template <class Size>
struct Pooling : Size {
  using Size::K;
  const float *x, *keys, *a;
  Index B, P, T, J;
  bool leaky;

  // Writes totals[b,t,j,k] = Σ_p factors[p,j] · x[p,k]. Each vector of positions goes through
  // weigh(positions, x, a, factors, work), where `factors` come in as the couplings.
  template <class Weigh>
  void stream(float* totals, Weigh weigh) const {
    // Neighbouring matrices share cache lines, so a sample is split only to keep threads busy.
    const Index slices =
        std::clamp<Index>(ceil_div(4 * thread_count(), std::max<Index>(B, 1)), 1, T);
    parallel(B * slices, [&](Index item, Scratch& scratch) {
      const Index K = this->K, J = this->J, b = item / slices;
      const Share share(T, slices, item % slices);
      Vec *inputs = scratch.take<Vec>(TILE * K), *factors = scratch.take<Vec>(TILE * J),
          *sums = scratch.take<Vec>(J * K), *work = scratch.take<Vec>(J + K);
      for (Index t = share.begin; t < share.end; t++) {
        const Index at = (b * T + t) * J * K;
        zero(sums, J * K);
        for (Index start = 0; start < P; start += TILE * LANES) {
          const Index vectors = std::min(TILE, ceil_div(P - start, LANES));
          auto positions = [&](Index n) {
            const Index p = start + n * LANES;
            return Positions{(b * P + p) * T + t, std::min(LANES, P - p), at};
          };
          // Three short loops, so that the processor overlaps the vectors' long chains.
          for (Index n = 0; n < vectors; n++) {
            rows_to_lanes(x + positions(n).first * K, T * K, positions(n).count, K, inputs + n * K);
            fetch_next(x, positions(n));
            combine(factors + n * J, 1, J, inputs + n * K, 1, K, {keys + at, K, 1});
          }
          for (Index n = 0; n < vectors; n++) softmax(factors + n * J, J, leaky);
          for (Index n = 0; n < vectors; n++)
            weigh(positions(n), inputs + n * K, activations(positions(n)), factors + n * J, work);
          for (Index j = 0; j < J; j++) {
            Index k = 0;
            for (; k + 8 <= K; k += 8)
              add_products<8>(sums + j * K + k, factors + j, J, inputs + k, K, vectors);
            for (; k < K; k++)
              add_products<1>(sums + j * K + k, factors + j, J, inputs + k, K, vectors);
          }
        }
        for (Index n = 0; n < J * K; n += LANES)
          store(totals + at + n, sum_lanes(sums + n, J * K - n), J * K - n);
      }
    });
  }

  // The same positions' capsules for a later matrix, which lie in the next cache line.
  INLINE void fetch_next(const float* capsules, Positions positions) const {
    for (Index lane = 0; lane < positions.count; lane++)
      prefetch(capsules + (positions.first + lane * T) * K + std::max<Index>(K, 16));
  }

  INLINE Vec activations(Positions positions) const {
    Vec values = splat(1.f);
    if (a)
      for (Index lane = 0; lane < positions.count; lane++)
        values[lane] = a[positions.first + lane * T];
    return values;
  }
};

}  // namespace

// x is [B,P,T,K], a [B,P,T] or null, and keys and pooled [B,T,J,K].
EXPORT int factorised_routing_forward(const float* x, const float* keys, const float* a,
                                      float* pooled, Index B, Index P, Index T, Index J, Index K,
                                      Index leaky) {
  return guarded_with_size(K, [&](auto size) {
    const Pooling<decltype(size)> pooling{size, x, keys, a, B, P, T, J, leaky != 0};
    pooling.stream(pooled, [=](Positions, const Vec*, Vec activation, Vec* c, Vec*) ALWAYS_INLINE {
      if (a)
        for (Index j = 0; j < J; j++) c[j] *= activation;
    });
  });
}

// grad_a is null if a is.
EXPORT int factorised_routing_backward(const float* x, const float* keys, const float* a,
                                       const float* grad_pooled, float* grad_x, float* grad_keys,
                                       float* grad_a, Index B, Index P, Index T, Index J, Index K,
                                       Index leaky, Index detach) {
  return guarded_with_size(K, [&](auto size) {
    const Pooling<decltype(size)> pooling{size, x, keys, a, B, P, T, J, leaky != 0};
    pooling.stream(grad_keys, [=](Positions positions, const Vec* inputs, Vec activation, Vec* c,
                                  Vec* work) ALWAYS_INLINE {
      const Index K = size.K;
      const float* grad = grad_pooled + positions.keys;
      Vec *grad_c = work, *grad_inputs = work + J;
      combine(grad_c, 1, J, inputs, 1, K, {grad, K, 1});
      const Vec mean = dot(grad_c, c, J);
      if (grad_a)
        for (Index lane = 0; lane < positions.count; lane++)
          grad_a[positions.first + lane * T] = mean[lane];
      if (a)
        for (Index j = 0; j < J; j++) c[j] *= activation;
      combine(grad_inputs, 1, K, c, 1, J, {grad, 1, K});
      // From here on, c holds the logits' gradient.
      for (Index j = 0; j < J; j++) c[j] = detach ? Vec{} : c[j] * (grad_c[j] - mean);
      combine<true>(grad_inputs, 1, K, c, 1, J, {keys + positions.keys, 1, K});
      lanes_to_rows(grad_inputs, K, grad_x + positions.first * K, T * K, positions.count);
      pooling.fetch_next(grad_x, positions);
    });
  });
}
