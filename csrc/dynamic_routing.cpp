// Dynamic routing that stores neither votes nor logits. The reference is ops/dynamic/reference.py.
//
// The logit of iteration t is vote[i,j] · V_t[j], where V_t is the sum of all earlier outputs. So
// an iteration is one pass over the input capsules that recomputes their votes, and the only state
// is a few [B,J,D] arrays.
#include "votes.h"

namespace {

template <class Sizes>
struct Routing : Votes<Sizes> {
  using V = Votes<Sizes>;
  using V::B, V::I, V::J, V::K, V::D, V::JD, V::blocks, V::u, V::read_inputs, V::matrix;
  Index iterations;
  bool leaky;

  // Where iteration t of a block lies in an [iterations, blocks, J·D] array of vectors.
  Index state(Index t, Index block) const { return (t * blocks + block) * JD; }
  // Where a block's first sample lies in [iterations, B, J·D], and in the couplings.
  Index sums_at(Index t, Index block) const { return (t * B + block * LANES) * JD; }
  Index couplings_at(Index t, Index block, Index i) const {
    return ((t * B + block * LANES) * I + i) * J;
  }

  float uniform() const { return 1.f / (J + leaky); }

  void squash_all(Vec* s) const {
    for (Index j = 0; j < JD; j += D) squash(s + j, s + j, D);
  }
  void squash_all_backward(const Vec* s, const Vec* grad_v, Vec* grad_s) const {
    for (Index j = 0; j < JD; j += D) squash_backward(s + j, grad_v + j, grad_s + j, D);
  }

  // One pass. Calls finish(block, Σ_i factors[i,j] · vote[i,j]). For each i, probe(block, j, vote,
  // work) sees each vote; then weigh(block, i, work) leaves the factors in the first J of work's
  // 3·J vectors. With `plain`, the factors are 1 instead. The work is also split over i: a small
  // batch then uses every thread, and a slice's matrices stay in cache from block to block.
  template <class Probe, class Weigh, class Finish>
  void stream(bool plain, Probe probe, Weigh weigh, Finish finish) const {
    Index runs = ceil_div(I, RUN),
          slices = std::clamp<Index>(ceil_div(std::max<Index>(8 * thread_count(), 256), blocks), 1,
                                     ceil_div(I + 1, 64));
    Scratch shared;
    Vec* partial = shared.take<Vec>(blocks * slices * JD);
    parallel(blocks * slices, [&](Index item, Scratch& scratch) {
      Vec *inputs = scratch.take<Vec>(RUN * K), *votes = scratch.zeros<Vec>(JD),
          *work = scratch.zeros<Vec>(3 * J);
      const Index block = item % blocks, slice = item / blocks;
      Vec* total = partial + (block * slices + slice) * JD;
      zero(total, JD);
      // A vote is added to the total just before the next capsule's replaces it. That way the
      // additions wait for the cache while the products run.
      auto settle = [=](Index j)
                        ALWAYS_INLINE { add_scaled(total + j * D, work[j], votes + j * D, D); };
      Share share(runs, slices, slice);
      for (Index first = share.begin * RUN; first < share.end * RUN; first += RUN) {
        Index count = std::min(RUN, I - first);
        read_inputs(block, first, count, inputs);
        for (Index n = 0; n < count; n++) {
          const float* matrices = matrix(first + n, 0);
          for (Index j = 0; j < J; j++, matrices += K * D) {
            if (plain) {
              this->template cast_vote<true>(inputs + n * K, matrices, 512, total + j * D);
            } else {
              settle(j);
              this->cast_vote(inputs + n * K, matrices, 512, votes + j * D);
              probe(block, j, votes + j * D, work);
            }
          }
          if (!plain) weigh(block, first + n, work);
        }
      }
      for (Index j = 0; j < J; j++) settle(j);
    });
    parallel(blocks, [&](Index block, Scratch&) {
      Vec* total = partial + block * slices * JD;
      for (Index slice = 1; slice < slices; slice++)
        add_scaled(total, splat(1.f), total + slice * JD, JD);
      finish(block, total);
    });
  }

  // The votes [J·D] of one sample's input i, with the lanes along D.
  void cast_votes_alone(Index sample, Index i, float* votes) const {
    const Index K = this->K, D = this->D;
    const float *capsule = u + (sample * I + i) * K, *from = matrix(i, 0);
    for (Index j = 0; j < J; j++, from += K * D) {
      prefetch(from + 1024, K * D);
      for (Index d = 0; d < D; d += LANES) {
        Vec vote{};
        UNROLL_4 for (Index k = 0; k < K; k++) vote += capsule[k] * load(from + k * D + d, D - d);
        store(votes + j * D + d, vote, D - d);
      }
    }
  }

  // A forward pass for so few samples that most lanes would idle: here each lane holds one input
  // capsule. Leaves the sums in `total` as `stream` gives them.
  void stream_few(Index t, const Vec* earlier, float* couplings, Vec* total) const {
    const Index runs = ceil_div(I, LANES), slices = std::clamp<Index>(runs, 1, 4 * thread_count());
    Scratch shared;
    Vec* partial = shared.zeros<Vec>(B * slices * JD);
    parallel(B * slices, [&](Index item, Scratch& scratch) {
      const Index sample = item / slices;
      float* rows = scratch.take<float>(LANES * JD);
      Vec *votes = scratch.take<Vec>(JD), *outputs = scratch.take<Vec>(JD),
          *c = scratch.take<Vec>(J);
      for (Index n = 0; n < JD; n++) outputs[n] = splat(earlier[n][sample]);
      Share share(runs, slices, item % slices);
      for (Index first = share.begin * LANES; first < share.end * LANES; first += LANES) {
        const Index count = std::min(LANES, I - first);
        for (Index n = 0; n < count; n++) cast_votes_alone(sample, first + n, rows + n * JD);
        rows_to_lanes(rows, JD, count, JD, votes);
        for (Index j = 0; j < J; j++)
          c[j] = t ? dot(votes + j * D, outputs + j * D, D) : splat(1.f);
        if (t) softmax(c, J, leaky);
        if (t && couplings)
          lanes_to_rows(c, J, couplings + ((t * B + sample) * I + first) * J, J, count);
        for (Index j = 0; j < J; j++)
          add_scaled(partial + item * JD + j * D, c[j], votes + j * D, D);
      }
    });
    zero(total, JD);
    for (Index sample = 0; sample < B; sample++) {
      Vec* sums = partial + sample * slices * JD;
      for (Index slice = 1; slice < slices; slice++)
        add_scaled(sums, splat(1.f), sums + slice * JD, JD);
      for (Index n = 0; n < JD; n++)
        for (Index lane = 0; lane < LANES; lane++) total[n][sample] += sums[n][lane];
    }
  }
};

template <class Sizes>
struct Backward : Routing<Sizes> {
  using R = Routing<Sizes>;
  using R::I, R::T, R::J, R::K, R::D, R::iterations, R::leaky, R::blocks, R::samples, R::state,
      R::couplings_at, R::read_inputs, R::matrix, R::uniform;
  bool detach;
  const float* grad_couplings;
  Vec *earlier, *grad_sums;  // V_t and the gradient of s_t, as [iterations, blocks, J·D].

  // An iteration's work space is [3][J]: the couplings' gradient, the logits, and a spare.
  INLINE void probe(Index t, Index block, Index j, const Vec* vote, Vec* work) const {
    work[j] = dot(vote, grad_sums + state(t, block) + j * D, D);
    work[J + j] = dot(vote, earlier + state(t, block) + j * D, D);
  }

  // After that, makes it the logits' gradient and the couplings. For t ≥ 1.
  void weigh(Index t, Index block, Index i, Vec* work) const {
    softmax(work + J, J, leaky);
    if (grad_couplings) {
      rows_to_lanes(grad_couplings + couplings_at(t, block, i), I * J, samples(block), J,
                    work + 2 * J);
      add_scaled(work, splat(1.f), work + 2 * J, J);
    }
    softmax_backward(work, work + J, J);
  }

  // The first iteration whose couplings matter and depend on the votes.
  Index first_routed() const { return std::max<Index>(detach ? iterations - 1 : 0, 1); }

  // The gradient of one vote, Σ_t c_t · grad s_t + grad logit_t · V_t, from each iteration's work.
  INLINE void grad_vote(Index block, Index j, const Vec* work, Vec* grad) const {
    const Index D = this->D;
    const float first_coupling = detach && iterations > 1 ? 0.f : uniform();
    const Vec* grad_s = grad_sums + state(0, block) + j * D;
    UNROLL_4 for (Index d = 0; d < D; d++) grad[d] = first_coupling * grad_s[d];
    for (Index t = first_routed(); t < iterations; t++) {
      const Vec c = work[(3 * t + 1) * J + j], grad_logit = detach ? Vec{} : work[3 * t * J + j];
      const Vec* outputs = earlier + state(t, block) + j * D;
      grad_s = grad_sums + state(t, block) + j * D;
      UNROLL_4 for (Index d = 0; d < D; d++) grad[d] += c * grad_s[d] + grad_logit * outputs[d];
    }
  }

  // The last pass. Each item owns a run of matrices, so threads share no sums. It takes one output
  // at a time for the whole run, which keeps that output's state in the nearest cache.
  void input_gradients(float* grad_u, float* grad_weight) const {
    const Index run = std::clamp<Index>(T / (4 * thread_count()), 1, RUN);
    parallel(ceil_div(T, run), [=](Index item, Scratch& scratch) {
      const Index J = this->J, K = this->K, D = this->D, vectors = this->row_vectors();
      const Index each = 3 * J * iterations, from = first_routed();
      const Index first = item * run, count = std::min(run, T - first);
      const float* matrices = matrix(first, 0);
      Vec *inputs = scratch.take<Vec>(count * K), *grad_inputs = scratch.take<Vec>(count * K);
      Vec *vote = scratch.take<Vec>(D), *work = scratch.take<Vec>(count * each);
      Vec *rows = scratch.zeros<Vec>(LANES * vectors),
          *grad_matrices = scratch.zeros<Vec>(count * J * K * vectors);
      for (Index block = 0; block < blocks; block++) {
        for (Index i = first; i < I; i += T) {
          read_inputs(block, i, count, inputs);
          for (Index j = 0; j < J && from < iterations; j++) {
            for (Index n = 0; n < count; n++) {
              this->cast_vote(inputs + n * K, matrices + (n * J + j) * K * D, K * D, vote);
              for (Index t = from; t < iterations; t++)
                probe(t, block, j, vote, work + n * each + 3 * J * t);
            }
          }
          for (Index n = 0; n < count; n++)
            for (Index t = from; t < iterations; t++)
              weigh(t, block, i + n, work + n * each + 3 * J * t);
          zero(grad_inputs, count * K);
          for (Index j = 0; j < J; j++) {
            for (Index n = 0; n < count; n++) {
              grad_vote(block, j, work + n * each, vote);
              this->cast_vote_backward(block, inputs + n * K, matrices + (n * J + j) * K * D, vote,
                                       rows, grad_inputs + n * K,
                                       grad_matrices + (n * J + j) * K * vectors);
            }
          }
          lanes_to_rows(grad_inputs, count * K, grad_u + (block * LANES * I + i) * K, I * K,
                        samples(block));
        }
      }
      this->write_matrices(grad_matrices, first, count, grad_weight);
    });
  }
};

}  // namespace

// Writes v [B,J,D], each iteration's s as sums [iterations,B,J,D], and couplings unless it is null.
EXPORT int dynamic_routing_forward(const float* u, const float* weight, const float* bias, float* v,
                                   float* sums, float* couplings, Index B, Index I, Index T,
                                   Index J, Index K, Index D, Index iterations, Index leaky) {
  if (B == 0) return 0;
  return guarded_with_sizes(K, D, [&](auto sizes) {
    Routing<decltype(sizes)> r{{sizes, u, weight, B, I, T, J}, iterations, leaky != 0};
    Scratch scratch;
    Vec *earlier = scratch.zeros<Vec>(r.blocks * r.JD), *few_sums = scratch.take<Vec>(r.JD);
    if (couplings) std::fill_n(couplings, B * I * J, r.uniform());
    for (Index t = 0; t < iterations; t++) {
      auto finish = [&](Index block, Vec* s) {
        for (Index n = 0; n < r.JD; n++)
          s[n] = s[n] * (t ? 1.f : r.uniform()) + (bias ? bias[n] : 0.f);
        lanes_to_rows(s, r.JD, sums + r.sums_at(t, block), r.JD, r.samples(block));
        r.squash_all(s);
        add_scaled(earlier + block * r.JD, splat(1.f), s, r.JD);
        if (t == iterations - 1)
          lanes_to_rows(s, r.JD, v + r.sums_at(0, block), r.JD, r.samples(block));
      };
      if (8 * B <= LANES) {
        r.stream_few(t, earlier, couplings, few_sums);
        finish(0, few_sums);
        continue;
      }
      r.stream(
          t == 0,
          [&](Index block, Index j, const Vec* vote, Vec* c)
              ALWAYS_INLINE { c[j] = dot(vote, earlier + block * r.JD + j * r.D, r.D); },
          [&](Index block, Index i, Vec* c) {
            softmax(c, J, leaky);
            if (couplings)
              lanes_to_rows(c, J, couplings + r.couplings_at(t, block, i), I * J, r.samples(block));
          },
          finish);
    }
  });
}

// grad_couplings may be null. grad_bias [J,D] is always written.
EXPORT int dynamic_routing_backward(const float* u, const float* weight, const float* sums,
                                    const float* grad_v, const float* grad_couplings, float* grad_u,
                                    float* grad_weight, float* grad_bias, Index B, Index I, Index T,
                                    Index J, Index K, Index D, Index iterations, Index leaky,
                                    Index detach) {
  return guarded_with_sizes(K, D, [&](auto sizes) {
    Routing<decltype(sizes)> forward{{sizes, u, weight, B, I, T, J}, iterations, leaky != 0};
    Index JD = forward.JD, states = iterations * forward.blocks * JD, last = iterations - 1;
    Scratch shared;
    Backward<decltype(sizes)> r{forward, detach != 0, grad_couplings, shared.zeros<Vec>(states),
                                shared.zeros<Vec>(states)};
    // An earlier output reaches the loss through every later V, so its gradient is their sum.
    Vec* grad_later = shared.zeros<Vec>(r.blocks * JD);
    auto read_sums = [&](Index t, Index block, Vec* s) {
      rows_to_lanes(sums + r.sums_at(t, block), JD, r.samples(block), JD, s);
    };

    parallel(r.blocks, [&](Index block, Scratch& scratch) {
      Vec *s = scratch.take<Vec>(JD), *grad = scratch.take<Vec>(JD);
      for (Index t = 0; t < last; t++) {
        read_sums(t, block, s);
        r.squash_all(s);
        for (Index n = 0; n < JD; n++)
          r.earlier[r.state(t + 1, block) + n] = r.earlier[r.state(t, block) + n] + s[n];
      }
      read_sums(last, block, s);
      rows_to_lanes(grad_v + r.sums_at(0, block), JD, r.samples(block), JD, grad);
      r.squash_all_backward(s, grad, r.grad_sums + r.state(last, block));
    });
    for (Index t = last; t > 0 && !detach && B > 0; t--) {
      r.stream(
          false,
          [&](Index block, Index j, const Vec* vote, Vec* work)
              ALWAYS_INLINE { r.probe(t, block, j, vote, work); },
          [&](Index block, Index i, Vec* work) { r.weigh(t, block, i, work); },
          [&](Index block, Vec* grad_earlier) {
            add_scaled(grad_later + block * JD, splat(1.f), grad_earlier, JD);
            Vec* s = grad_earlier;  // Its memory is free again.
            read_sums(t - 1, block, s);
            r.squash_all_backward(s, grad_later + block * JD, r.grad_sums + r.state(t - 1, block));
          });
    }
    r.input_gradients(grad_u, grad_weight);

    Vec* bias_lanes = shared.zeros<Vec>(JD);
    for (Index at = 0; at < states; at += JD)
      add_scaled(bias_lanes, splat(1.f), r.grad_sums + at, JD);
    zero(grad_bias, JD);
    for (Index n = 0; n < JD; n++)
      for (Index lane = 0; lane < LANES; lane++) grad_bias[n] += bias_lanes[n][lane];
  });
}
