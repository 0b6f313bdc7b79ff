// Attention routing, one position in each lane. The reference is ops/attention/reference.py.
#include "lanewise.h"
#include "runtime.h"

namespace {

struct Attention {
  // Votes are [R,N,M,D], or [R,M,N,D] as a grouped convolution writes them.
  Index R, N, M, D, input_major;
  Index MD = M * D, row = N * MD, blocks = ceil_div(R, LANES);

  Index positions(Index block) const { return std::min(LANES, R - block * LANES); }
  Index vote_at(Index block, Index n, Index m) const { return block * LANES * row + (input_major ? m * N + n : n * M + m) * D; }
  Index output_at(Index block, Index n) const { return block * LANES * N + n; }

  template <class T>
  void read_votes(const T* votes, Index block, Index n, Vec* to) const {
    for (Index m = 0; m < M; m++) rows_to_lanes(votes + vote_at(block, n, m), row, positions(block), D, to + m * D);
  }
};

template <class T>
void forward(Attention a, const T* all_votes, const float* weight, float* sums, float* couplings) {
  Index N = a.N, M = a.M, D = a.D;
  parallel(a.blocks, [&](Index block, Scratch& scratch) {
    Vec *votes = scratch.take<Vec>(a.MD), *c = scratch.take<Vec>(M), *s = scratch.take<Vec>(D);
    for (Index n = 0; n < N; n++) {
      a.read_votes(all_votes, block, n, votes);
      combine(c, 1, M, votes, 1, a.MD, {weight + n * M * a.MD, a.MD, 1});
      softmax(c, M);
      zero(s, D);
      for (Index m = 0; m < M; m++) add_scaled(s, c[m], votes + m * D, D);
      lanes_to_rows(s, D, sums + a.output_at(block, n) * D, N * D, a.positions(block));
      lanes_to_rows(c, M, couplings + a.output_at(block, n) * M, N * M, a.positions(block));
    }
  });
}

template <class T>
void backward(Attention a, const T* all_votes, const float* weight, const float* couplings, const float* grad_sums,
              const float* grad_couplings, T* grad_votes, float* grad_weight) {
  Index N = a.N, M = a.M, D = a.D, vectors = ceil_div(a.MD, LANES), size = N * M * vectors;
  Index parts = std::min(a.blocks, 4 * thread_count());
  Scratch shared;
  Vec* partial = shared.take<Vec>(parts * size);
  parallel(parts, [&](Index part, Scratch& scratch) {
    Vec *votes = scratch.take<Vec>(a.MD), *grad = scratch.take<Vec>(a.MD), *rows = scratch.zeros<Vec>(LANES * vectors);
    Vec *c = scratch.take<Vec>(M), *grad_c = scratch.take<Vec>(M), *grad_s = scratch.take<Vec>(D);
    zero(partial + part * size, size);
    Share share(a.blocks, parts, part);
    for (Index block = share.begin; block < share.end; block++) {
      for (Index n = 0, count = a.positions(block); n < N; n++) {
        for (Index r = 0; r < count; r++)
          for (Index m = 0; m < M; m++)
            for (Index d = 0; d < D; d += LANES)
              store((float*)(rows + r * vectors) + m * D + d, load(all_votes + a.vote_at(block, n, m) + r * a.row + d, D - d), D - d);
        rows_to_lanes((float*)rows, vectors * LANES, count, a.MD, votes);
        rows_to_lanes(couplings + a.output_at(block, n) * M, N * M, count, M, c);
        rows_to_lanes(grad_sums + a.output_at(block, n) * D, N * D, count, D, grad_s);
        if (grad_couplings) rows_to_lanes(grad_couplings + a.output_at(block, n) * M, N * M, count, M, grad_c);
        else zero(grad_c, M);
        for (Index m = 0; m < M; m++) grad_c[m] += dot(votes + m * D, grad_s, D);
        softmax_backward(grad_c, c, M);
        combine(grad, 1, a.MD, grad_c, 1, M, {weight + n * M * a.MD, 1, a.MD});
        for (Index m = 0; m < M; m++) {
          add_scaled(grad + m * D, c[m], grad_s, D);
          lanes_to_rows(grad + m * D, D, grad_votes + a.vote_at(block, n, m), a.row, count);
        }
        add_outer_products(partial + part * size + n * M * vectors, grad_c, M, rows, vectors, count);
      }
    }
  });
  for (Index v = 0; v < size; v++) {
    Vec total{};
    for (Index part = 0; part < parts; part++) total += partial[part * size + v];
    Index column = v % vectors * LANES;
    store(grad_weight + v / vectors * a.MD + column, total, a.MD - column);
  }
}

}  // namespace

EXPORT int attention_routing_forward(const void* votes, const float* weight, float* sums, float* couplings,
                                     Index R, Index N, Index M, Index D, Index input_major, Index is_bf16) {
  return guarded(is_bf16, [&](auto type) {
    forward({R, N, M, D, input_major}, (const decltype(type)*)votes, weight, sums, couplings);
  });
}

// grad_couplings may be null.
EXPORT int attention_routing_backward(const void* votes, const float* weight, const float* couplings, const float* grad_sums,
                                      const float* grad_couplings, void* grad_votes, float* grad_weight,
                                      Index R, Index N, Index M, Index D, Index input_major, Index is_bf16) {
  return guarded(is_bf16, [&](auto type) {
    using T = decltype(type);
    backward({R, N, M, D, input_major}, (const T*)votes, weight, couplings, grad_sums, grad_couplings, (T*)grad_votes, grad_weight);
  });
}
