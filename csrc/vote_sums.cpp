// Sums over votes that store no votes. The reference is ops/vote_sums/reference.py.
//
// Both sums, and all their gradients, are derivatives of one number for each sample:
//     F = Σ_i Σ_j Σ_d c[i,j] · term[i,j,d] · v[j,d],    term = vote, or (vote − centre[j])².
// That by v is the sum over the inputs, and that by c is the agreement. One pass gives those that
// are wanted.
#include "votes.h"

namespace {

template <class Sizes>
struct Pass : Votes<Sizes> {
  using V = Votes<Sizes>;
  using V::I, V::T, V::J, V::K, V::D, V::JD, V::blocks, V::samples;
  const float* c;
  const Vec *v, *centre;  // [blocks, J·D]
  float *by_c, *by_u, *by_weight;

  // Takes a share of the matrices, and adds to sums [blocks, J·D] that are this share's alone.
  void run(Share share, Vec* by_v, Vec* by_centre, Scratch& scratch) const {
    const Index J = this->J, K = this->K, D = this->D, each = K * this->row_vectors();
    Vec *inputs = scratch.take<Vec>(RUN * K), *by_inputs = scratch.take<Vec>(RUN * K);
    Vec *weights = scratch.take<Vec>(RUN * J), *agreements = scratch.take<Vec>(RUN * J);
    Vec *vote = scratch.take<Vec>(D), *by_vote = scratch.take<Vec>(D);
    Vec *term = centre ? scratch.take<Vec>(D) : vote,
        *rows = scratch.zeros<Vec>(LANES * this->row_vectors());
    Vec* by_matrices = scratch.take<Vec>(RUN * J * each);
    for (Index first = share.begin; first < share.end; first += RUN) {
      const Index count = std::min(RUN, share.end - first);
      const float* matrices = this->matrix(first, 0);
      if (by_weight) zero(by_matrices, count * J * each);
      for (Index block = 0; block < blocks; block++) {
        for (Index i = first; i < I; i += T) {
          const Index at = block * LANES * I + i;
          this->read_inputs(block, i, count, inputs);
          if (c) rows_to_lanes(c + at * J, I * J, samples(block), count * J, weights);
          if (by_weight) zero(by_inputs, count * K);
          for (Index j = 0, state = block * JD; j < J; j++, state += D) {
            for (Index n = 0; n < count; n++) {
              const Index pair = n * J + j;
              this->cast_vote(inputs + n * K, matrices + pair * K * D, K * D, vote);
              if (centre) {
                UNROLL_4 for (Index d = 0; d < D; d++) {
                  vote[d] -= centre[state + d];
                  term[d] = vote[d] * vote[d];
                }
              }
              if (by_c) agreements[pair] = dot(term, v + state, D);
              if (by_v) add_scaled(by_v + state, weights[pair], term, D);
              if (!by_weight) continue;
              UNROLL_4 for (Index d = 0; d < D; d++) by_vote[d] = weights[pair] * v[state + d];
              if (centre) {
                UNROLL_4 for (Index d = 0; d < D; d++) {
                  by_vote[d] *= 2.f * vote[d];
                  by_centre[state + d] -= by_vote[d];
                }
              }
              this->cast_vote_backward(block, inputs + n * K, matrices + pair * K * D, by_vote,
                                       rows, by_inputs + n * K, by_matrices + pair * each);
            }
          }
          if (by_c) lanes_to_rows(agreements, count * J, by_c + at * J, I * J, samples(block));
          if (by_weight) lanes_to_rows(by_inputs, count * K, by_u + at * K, I * K, samples(block));
        }
      }
      if (by_weight) this->write_matrices(by_matrices, first, count, by_weight);
    }
  }

  // From [B, J·D] to lanes, and back from the sum of several shares' results. Null stays null.
  const Vec* to_lanes(const float* rows, Scratch& scratch) const {
    if (!rows) return nullptr;
    Vec* lanes = scratch.take<Vec>(blocks * JD);
    for (Index block = 0; block < blocks; block++)
      rows_to_lanes(rows + block * LANES * JD, JD, samples(block), JD, lanes + block * JD);
    return lanes;
  }
  void to_rows(Vec* partial, Index shares, float* rows) const {
    parallel(rows ? blocks : 0, [&](Index block, Scratch&) {
      Vec* total = partial + block * JD;
      for (Index share = 1; share < shares; share++)
        add_scaled(total, splat(1.f), total + share * blocks * JD, JD);
      lanes_to_rows(total, JD, rows + block * LANES * JD, JD, samples(block));
    });
  }
};

}  // namespace

// Writes the derivatives that are not null. by_u and by_weight come together, with by_centre if
// there is a centre. An input that no wanted derivative depends on may be null.
EXPORT int vote_sums(const float* u, const float* weight, const float* centre, const float* c,
                     const float* v, float* by_u, float* by_weight, float* by_centre, float* by_c,
                     float* by_v, Index B, Index I, Index T, Index J, Index K, Index D) {
  return guarded_with_sizes(K, D, [&](auto sizes) {
    Pass<decltype(sizes)> pass{
        {sizes, u, weight, B, I, T, J}, c, nullptr, nullptr, by_c, by_u, by_weight};
    Scratch shared;
    pass.v = pass.to_lanes(v, shared), pass.centre = pass.to_lanes(centre, shared);
    const Index shares = std::min(T, 4 * thread_count()), size = pass.blocks * pass.JD;
    Vec *sums = by_v ? shared.zeros<Vec>(shares * size) : nullptr,
        *centres = by_centre ? shared.zeros<Vec>(shares * size) : nullptr;
    parallel(shares, [&](Index share, Scratch& scratch) {
      pass.run({T, shares, share}, sums ? sums + share * size : nullptr,
               centres ? centres + share * size : nullptr, scratch);
    });
    pass.to_rows(sums, shares, by_v);
    pass.to_rows(centres, shares, by_centre);
  });
}
