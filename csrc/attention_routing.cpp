// Attention routing, one position in each lane. The reference is ops/attention/reference.py.
#include "lanewise.h"
#include "runtime.h"

namespace {

struct Attention {
  // Votes are [R,N,M,D], or [R,M,N,D] as a grouped convolution writes them.
  Index R, N, M, D, input_major;
  Index MD = M * D, row = N * MD, blocks = ceil_div(R, LANES);

  Index positions(Index block) const { return std::min(LANES, R - block * LANES); }
  Index vote_at(Index block, Index n, Index m) const {
    return block * LANES * row + (input_major ? m * N + n : n * M + m) * D;
  }
  Index output_at(Index block, Index n) const { return block * LANES * N + n; }

  // While output n of a block is worked on, fetches the n-th part of the next block.
  template <class T>
  void fetch_next(const T* votes, Index block, Index n) const {
    prefetch(votes + ((block + 1) * N + n) * LANES * MD, LANES * MD);
  }

  template <class T>
  void read_votes(const T* votes, Index block, Index n, Vec* to) const {
    for (Index m = 0; m < M; m++)
      rows_to_lanes(votes + vote_at(block, n, m), row, positions(block), D, to + m * D);
  }
};

template <class T>
void forward(Attention a, const T* all_votes, const float* weight, float* sums, float* couplings) {
  Index N = a.N, M = a.M, D = a.D;
  Index parts = std::min(a.blocks, 8 * thread_count());
  parallel(parts, [&](Index part, Scratch& scratch) {
    Vec *votes = scratch.take<Vec>(a.MD), *c = scratch.take<Vec>(M), *s = scratch.take<Vec>(D);
    Share share(a.blocks, parts, part);
    for (Index block = share.begin; block < share.end; block++) {
      for (Index n = 0; n < N; n++) {
        a.read_votes(all_votes, block, n, votes);
        a.fetch_next(all_votes, block, n);
        combine(c, 1, M, votes, 1, a.MD, {weight + n * M * a.MD, a.MD, 1});
        softmax(c, M);
        zero(s, D);
        for (Index m = 0; m < M; m++) add_scaled(s, c[m], votes + m * D, D);
        lanes_to_rows(s, D, sums + a.output_at(block, n) * D, N * D, a.positions(block));
        lanes_to_rows(c, M, couplings + a.output_at(block, n) * M, N * M, a.positions(block));
      }
    }
  });
}

template <class T>
void backward(Attention a, const T* all_votes, const float* weight, const float* couplings,
              const float* grad_sums, const float* grad_couplings, T* grad_votes,
              float* grad_weight) {
  Index N = a.N, M = a.M, D = a.D, capsule_vectors = ceil_div(D, LANES),
        vectors = M * capsule_vectors, size = N * M * vectors;
  Index parts = std::min(a.blocks, 4 * thread_count());
  Scratch shared;
  Vec* partial = shared.take<Vec>(parts * size);  // Each is [N][input m][its vectors][logit].
  parallel(parts, [=](Index part, Scratch& scratch) {
    Vec *votes = scratch.take<Vec>(a.MD), *weights = scratch.take<Vec>(M),
        *rows = scratch.take<Vec>(LANES);
    Vec *c = scratch.take<Vec>(M), *grad_c = scratch.take<Vec>(M), *grad_s = scratch.take<Vec>(D);
    zero(partial + part * size, size);
    Share share(a.blocks, parts, part);
    for (Index block = share.begin; block < share.end; block++) {
      for (Index n = 0, count = a.positions(block); n < N; n++) {
        a.read_votes(all_votes, block, n, votes);
        a.fetch_next(all_votes, block, n);
        rows_to_lanes(couplings + a.output_at(block, n) * M, N * M, count, M, c);
        rows_to_lanes(grad_sums + a.output_at(block, n) * D, N * D, count, D, grad_s);
        if (grad_couplings)
          rows_to_lanes(grad_couplings + a.output_at(block, n) * M, N * M, count, M, grad_c);
        else
          zero(grad_c, M);
        for (Index m = 0; m < M; m++) grad_c[m] += dot(votes + m * D, grad_s, D);
        softmax_backward(grad_c, c, M);
        a.fetch_next(grad_votes, block, n);
        // The rest has no sum over a capsule's elements, so it runs with those along the lanes.
        for (Index m = 0, v = n * vectors; m < M; m++) {
          for (Index d = 0; d < D; d += LANES, v++) {
            const Index at = a.vote_at(block, n, m) + d, row = a.row, left = D - d;
            const float* grad_out = grad_sums + a.output_at(block, n) * D + d;
            for (Index p = 0; p < M; p++)
              weights[p] = load(weight + ((n * M + p) * M + m) * D + d, left);
            combine(rows, 1, LANES, weights, 1, M, {(float*)grad_c, 1, LANES});
            for (Index r = 0; r < count; r++) {
              store(grad_votes + at + r * row,
                    rows[r] + ((float*)(c + m))[r] * load(grad_out + r* N* D, left), left);
              rows[r] = load(all_votes + at + r * row, left);
            }
            add_outer_products(partial + part * size + v * M, grad_c, M, rows, 1, count);
          }
        }
      }
    }
  });
  for (Index v = 0; v < size; v++) {
    Vec total{};
    for (Index part = 0; part < parts; part++) total += partial[part * size + v];
    Index logit = v % M, d = v / M % capsule_vectors * LANES, m = v / M / capsule_vectors % M,
          n = v / M / vectors;
    store(grad_weight + ((n * M + logit) * M + m) * D + d, total, D - d);
  }
}

}  // namespace

EXPORT int attention_routing_forward(const void* votes, const float* weight, float* sums,
                                     float* couplings, Index R, Index N, Index M, Index D,
                                     Index input_major, Index is_bf16) {
  return guarded(is_bf16, [&](auto type) {
    forward({R, N, M, D, input_major}, (const decltype(type)*)votes, weight, sums, couplings);
  });
}

// grad_couplings may be null.
EXPORT int attention_routing_backward(const void* votes, const float* weight,
                                      const float* couplings, const float* grad_sums,
                                      const float* grad_couplings, void* grad_votes,
                                      float* grad_weight, Index R, Index N, Index M, Index D,
                                      Index input_major, Index is_bf16) {
  return guarded(is_bf16, [&](auto type) {
    using T = decltype(type);
    backward({R, N, M, D, input_major}, (const T*)votes, weight, couplings, grad_sums,
             grad_couplings, (T*)grad_votes, grad_weight);
  });
}
