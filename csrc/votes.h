// Votes that are computed again wherever they are needed. Each lane holds one sample, and the
// weights are broadcast.
#pragma once

#include "lanewise.h"
#include "runtime.h"

constexpr Index RUN = 8;  // Input capsules that are moved into lanes at a time.

// The paper's capsule sizes get code of their own, whose short loops the compiler can unroll.
struct AnySizes {
  Index K, D;
};
struct PaperSizes {
  static constexpr Index K = 8, D = 16;
};
template <class Body>
int guarded_with_sizes(Index K, Index D, Body body) {
  return guarded(
      [&] { K == PaperSizes::K&& D == PaperSizes::D ? body(PaperSizes{}) : body(AnySizes{K, D}); });
}

template <class Sizes>
struct Votes : Sizes {
  using Sizes::K, Sizes::D;
  const float *u, *weight;
  Index B, I, T, J;
  Index JD = J * D, blocks = ceil_div(B, LANES);

  Index samples(Index block) const { return std::min(LANES, B - block * LANES); }
  // Vectors that hold one row of a matrix.
  Index row_vectors() const { return ceil_div(D, LANES); }

  void read_inputs(Index block, Index i, Index count, Vec* to) const {
    rows_to_lanes(u + (block * LANES * I + i) * K, I * K, samples(block), count * K, to);
    for (Index b = 0; b < samples(block); b++)
      prefetch(u + ((block * LANES + b) * I + i + count) * K, count * K);
  }

  // Capsule i's matrix for output j.
  const float* matrix(Index i, Index j) const { return weight + (i % T * J + j) * K * D; }

  // vote = capsule · matrix, or += with `Add`. `ahead` is how far on the next matrices lie.
  template <bool Add = false>
  INLINE void cast_vote(const Vec* capsule, const float* matrix, Index ahead, Vec* vote) const {
    for (Index n = 0; n < K * D; n += 16) __builtin_prefetch(matrix + ahead + n);
    combine<Add>(vote, 1, D, capsule, 1, K, {matrix, 1, D});
  }

  // Adds a vote's gradient to its capsule's and its matrix's. `rows` is zeroed scratch memory of
  // LANES rows.
  INLINE void cast_vote_backward(Index block, const Vec* capsule, const float* matrix,
                                 const Vec* grad_vote, Vec* rows, Vec* grad_capsule,
                                 Vec* grad_matrix) const {
    lanes_to_rows(grad_vote, D, (float*)rows, row_vectors() * LANES, LANES);
    combine<true>(grad_capsule, 1, K, grad_vote, 1, D, {matrix, D, 1});
    add_outer_products(grad_matrix, capsule, K, rows, row_vectors(), samples(block));
  }

  // Writes the gradients of the matrices of `count` capsules.
  void write_matrices(const Vec* grad_matrices, Index first, Index count, float* to) const {
    for (Index row = 0; row < count * J * K; row++)
      for (Index d = 0; d < D; d += LANES)
        store(to + (first * J * K + row) * D + d, grad_matrices[row * row_vectors() + d / LANES],
              D - d);
  }
};
