// Dynamic routing that stores neither votes nor logits. The reference is ops/dynamic/reference.py.
//
// The logit of iteration t is vote[i,j] · V_t[j], where V_t is the sum of all earlier outputs. So an
// iteration is one pass over the input capsules that recomputes their votes, and the only state is a
// few [B,J,D] arrays. Each lane holds one sample, and the weights are broadcast.
#include "lanewise.h"
#include "runtime.h"

namespace {

constexpr Index RUN = 8;  // Input capsules that are moved into lanes at a time.

struct Routing {
  const float *u, *weight;
  Index B, I, T, J, K, D, iterations;
  bool leaky;
  Index JD = J * D, blocks = ceil_div(B, LANES);

  Index samples(Index block) const { return std::min(LANES, B - block * LANES); }
  // Where iteration t of a block lies in an [iterations, blocks, J·D] array of vectors.
  Index state(Index t, Index block) const { return (t * blocks + block) * JD; }
  // Where a block's first sample lies in [iterations, B, J·D], and in the couplings.
  Index sums_at(Index t, Index block) const { return (t * B + block * LANES) * JD; }
  Index couplings_at(Index t, Index block, Index i) const { return ((t * B + block * LANES) * I + i) * J; }

  void read_inputs(Index block, Index i, Index count, Vec* to) const {
    rows_to_lanes(u + (block * LANES * I + i) * K, I * K, samples(block), count * K, to);
  }

  void cast_votes(const Vec* capsule, Index i, Vec* votes) const {
    const float* matrices = weight + i % T * JD * K;
    for (Index j = 0; j < J; j++) combine(votes + j * D, 1, D, capsule, 1, K, {matrices + j * K * D, 1, D});
  }

  void agreements(const Vec* votes, const Vec* with, Vec* to) const {
    for (Index j = 0; j < J; j++) to[j] = dot(votes + j * D, with + j * D, D);
  }

  void couple(Index t, const Vec* votes, const Vec* earlier, Vec* c) const {
    if (t == 0) {
      std::fill_n(c, J, splat(1.f / (J + leaky)));
      return;
    }
    agreements(votes, earlier, c);
    softmax(c, J, leaky);
  }

  void add_weighted(Vec* to, const Vec* factors, const Vec* capsules) const {
    for (Index j = 0; j < J; j++) add_scaled(to + j * D, factors[j], capsules + j * D, D);
  }

  // v = squash(s) + plus
  void squash(const Vec* s, const Vec* plus, Vec* v) const {
    for (Index j = 0; j < JD; j += D) {
      Vec square = dot(s + j, s + j, D), scale = sqrt(square) / (1.f + square);
      for (Index d = j; d < j + D; d++) v[d] = plus ? s[d] * scale + plus[d] : s[d] * scale;
    }
  }

  void squash_backward(const Vec* s, const Vec* grad_v, Vec* grad_s) const {
    for (Index j = 0; j < JD; j += D) {
      Vec square = dot(s + j, s + j, D), length = sqrt(square), shrink = 1.f / (1.f + square);
      Vec along = select((Bits)(length == 0.f), Vec{}, dot(s + j, grad_v + j, D) / length);
      along *= (1.f - square) * shrink * shrink;
      for (Index d = j; d < j + D; d++) grad_s[d] = grad_v[d] * (length * shrink) + s[d] * along;
    }
  }

  // One pass. Calls finish(block, Σ_i factors[i,j] · vote[i,j]), where weigh(block, i, votes,
  // factors) fills the first J of 3·J vectors. A small batch is split over i to use every thread.
  template <class Weigh, class Finish>
  void stream(Weigh weigh, Finish finish) const {
    Index runs = ceil_div(I, RUN), slices = std::clamp<Index>(ceil_div(8 * thread_count(), blocks), 1, ceil_div(I + 1, 64));
    Scratch shared;
    Vec* partial = shared.take<Vec>(blocks * slices * JD);
    parallel(blocks * slices, [&](Index item, Scratch& scratch) {
      Vec *inputs = scratch.take<Vec>(RUN * K), *votes = scratch.take<Vec>(JD), *factors = scratch.take<Vec>(3 * J);
      Vec* total = partial + item * JD;
      zero(total, JD);
      Index block = item / slices;
      Share share(runs, slices, item % slices);
      for (Index first = share.begin * RUN; first < share.end * RUN; first += RUN) {
        Index count = std::min(RUN, I - first);
        read_inputs(block, first, count, inputs);
        for (Index n = 0; n < count; n++) {
          cast_votes(inputs + n * K, first + n, votes);
          weigh(block, first + n, votes, factors);
          add_weighted(total, factors, votes);
        }
      }
    });
    parallel(blocks, [&](Index block, Scratch&) {
      Vec* total = partial + block * slices * JD;
      for (Index slice = 1; slice < slices; slice++) add_scaled(total, splat(1.f), total + slice * JD, JD);
      finish(block, total);
    });
  }
};

struct Backward : Routing {
  const float* grad_couplings;
  Vec *earlier, *grad_sums;  // V_t and the gradient of s_t, as [iterations, blocks, J·D].

  // The couplings c of iteration t ≥ 1 and their logits' gradient; `spare` is J more vectors.
  void grad_logits(Index t, Index block, Index i, const Vec* votes, Vec* grad, Vec* c, Vec* spare) const {
    couple(t, votes, earlier + state(t, block), c);
    agreements(votes, grad_sums + state(t, block), grad);
    if (grad_couplings) {
      rows_to_lanes(grad_couplings + couplings_at(t, block, i), I * J, samples(block), J, spare);
      add_scaled(grad, splat(1.f), spare, J);
    }
    softmax_backward(grad, c, J);
  }

  // The gradient of one capsule's votes: Σ_t c_t · grad s_t + grad logit_t · V_t.
  void grad_votes(Index block, Index i, const Vec* votes, bool detach, Vec* work, Vec* grad) const {
    Vec *c = work, *logits = work + J;
    zero(grad, JD);
    for (Index t = detach ? iterations - 1 : 0; t < iterations; t++) {
      if (t == 0 || detach) {
        couple(t, votes, earlier + state(t, block), c);
      } else {
        grad_logits(t, block, i, votes, logits, c, work + 2 * J);
        add_weighted(grad, logits, earlier + state(t, block));
      }
      add_weighted(grad, c, grad_sums + state(t, block));
    }
  }

  // The last pass. Each item owns a run of matrices, so threads share no sums.
  void input_gradients(bool detach, float* grad_u, float* grad_weight) const {
    Index run = std::clamp<Index>(T / (4 * thread_count()), 1, RUN), vectors = ceil_div(JD, LANES);
    parallel(ceil_div(T, run), [&](Index item, Scratch& scratch) {
      Index first = item * run, count = std::min(run, T - first);
      Vec *inputs = scratch.take<Vec>(count * K), *grad_inputs = scratch.take<Vec>(count * K);
      Vec *votes = scratch.take<Vec>(JD), *grad = scratch.take<Vec>(JD), *work = scratch.take<Vec>(3 * J);
      Vec *rows = scratch.zeros<Vec>(LANES * vectors), *grad_matrices = scratch.zeros<Vec>(count * K * vectors);
      for (Index block = 0; block < blocks; block++) {
        for (Index i = first; i < I; i += T) {
          read_inputs(block, i, count, inputs);
          zero(grad_inputs, count * K);
          for (Index n = 0; n < count; n++) {
            cast_votes(inputs + n * K, i + n, votes);
            grad_votes(block, i + n, votes, detach, work, grad);
            const float* matrices = weight + (first + n) * JD * K;
            for (Index j = 0; j < J; j++) combine<true>(grad_inputs + n * K, 1, K, grad + j * D, 1, D, {matrices + j * K * D, D, 1});
            lanes_to_rows(grad, JD, (float*)rows, vectors * LANES, LANES);
            add_outer_products(grad_matrices + n * K * vectors, inputs + n * K, K, rows, vectors, samples(block));
          }
          lanes_to_rows(grad_inputs, count * K, grad_u + (block * LANES * I + i) * K, I * K, samples(block));
        }
      }
      for (Index n = 0; n < count; n++)
        for (Index j = 0; j < J; j++)
          for (Index k = 0; k < K; k++)
            std::copy_n((float*)(grad_matrices + (n * K + k) * vectors) + j * D, D, grad_weight + (((first + n) * J + j) * K + k) * D);
    });
  }
};

}  // namespace

// Writes v [B,J,D], each iteration's s as sums [iterations,B,J,D], and couplings unless it is null.
EXPORT int dynamic_routing_forward(const float* u, const float* weight, const float* bias, float* v, float* sums, float* couplings,
                                   Index B, Index I, Index T, Index J, Index K, Index D, Index iterations, Index leaky) {
  if (B == 0) return 0;
  return guarded([&] {
    Routing r{u, weight, B, I, T, J, K, D, iterations, leaky != 0};
    Scratch scratch;
    Vec* earlier = scratch.zeros<Vec>(r.blocks * r.JD);
    for (Index t = 0; t < iterations; t++) {
      r.stream([&](Index block, Index i, const Vec* votes, Vec* c) {
        r.couple(t, votes, earlier + block * r.JD, c);
        if (couplings) lanes_to_rows(c, J, couplings + r.couplings_at(t, block, i), I * J, r.samples(block));
      }, [&](Index block, Vec* s) {
        if (bias) for (Index n = 0; n < r.JD; n++) s[n] += bias[n];
        lanes_to_rows(s, r.JD, sums + r.sums_at(t, block), r.JD, r.samples(block));
        Vec* running = earlier + block * r.JD;
        bool last = t == iterations - 1;
        r.squash(s, last ? nullptr : running, running);
        if (last) lanes_to_rows(running, r.JD, v + r.sums_at(0, block), r.JD, r.samples(block));
      });
    }
  });
}

// grad_couplings may be null. grad_bias [J,D] is always written.
EXPORT int dynamic_routing_backward(const float* u, const float* weight, const float* sums, const float* grad_v, const float* grad_couplings,
                                    float* grad_u, float* grad_weight, float* grad_bias,
                                    Index B, Index I, Index T, Index J, Index K, Index D, Index iterations, Index leaky, Index detach) {
  return guarded([&] {
    Routing sizes{u, weight, B, I, T, J, K, D, iterations, leaky != 0};
    Index JD = sizes.JD, states = iterations * sizes.blocks * JD, last = iterations - 1;
    Scratch shared;
    Backward r{sizes, grad_couplings, shared.take<Vec>(states), shared.take<Vec>(states)};
    // An earlier output reaches the loss through every later V, so its gradient is their sum.
    Vec* grad_later = shared.zeros<Vec>(r.blocks * JD);
    auto read_sums = [&](Index t, Index block, Vec* s) { rows_to_lanes(sums + r.sums_at(t, block), JD, r.samples(block), JD, s); };

    parallel(r.blocks, [&](Index block, Scratch& scratch) {
      Vec *s = scratch.take<Vec>(JD), *grad = scratch.take<Vec>(JD);
      for (Index t = 0; t < last; t++) {
        read_sums(t, block, s);
        r.squash(s, t ? r.earlier + r.state(t, block) : nullptr, r.earlier + r.state(t + 1, block));
      }
      read_sums(last, block, s);
      rows_to_lanes(grad_v + r.sums_at(0, block), JD, r.samples(block), JD, grad);
      r.squash_backward(s, grad, r.grad_sums + r.state(last, block));
    });
    for (Index t = last; t > 0 && !detach && B > 0; t--) {
      r.stream([&](Index block, Index i, const Vec* votes, Vec* work) {
        r.grad_logits(t, block, i, votes, work, work + J, work + 2 * J);
      }, [&](Index block, Vec* grad_earlier) {
        add_scaled(grad_later + block * JD, splat(1.f), grad_earlier, JD);
        Vec* s = grad_earlier;  // Its memory is free again.
        read_sums(t - 1, block, s);
        r.squash_backward(s, grad_later + block * JD, r.grad_sums + r.state(t - 1, block));
      });
    }
    r.input_gradients(detach, grad_u, grad_weight);

    Vec* bias_lanes = shared.zeros<Vec>(JD);
    for (Index at = r.state(detach ? last : 0, 0); at < states; at += JD) add_scaled(bias_lanes, splat(1.f), r.grad_sums + at, JD);
    zero(grad_bias, JD);
    for (Index n = 0; n < JD; n++)
      for (Index lane = 0; lane < LANES; lane++) grad_bias[n] += bias_lanes[n][lane];
  });
}
