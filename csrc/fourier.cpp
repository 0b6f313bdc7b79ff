// The real Fourier transform of one line, unrolled for each even size.
#include "fourier.h"

namespace {

constexpr double PI = 3.14159265358979323846;

constexpr double cosine(double angle) {
  double sum = 0, term = 1;
  for (int n = 1; n < 60; n += 2) sum += term, term *= -angle * angle / (n * (n + 1));
  return sum * sum < 1e-20 ? 0 : sum;
}

template <int N>
struct Circle {
  float cos[N] = {}, sin[N] = {};
  constexpr Circle() {
    for (int i = 0; i < N; i++)
      cos[i] = cosine(2 * PI * i / N), sin[i] = cosine(2 * PI * i / N - PI / 2);
  }
};

// Folding a line about its middle halves the work: cosines see only the even part, sines the odd.
// Between the folded halves both matrices are symmetric, so the transpose just folds last.
template <int N, bool Transposed>
void transform(Vec* line, Index along, Index across, Index count) {
  constexpr int H = N / 2;
  constexpr Circle<N> circle;
  for (; count > 0; count--, line += across) {
    Vec even[H + 1], odd[H];
    even[0] = line[0], even[H] = line[H * along];
    UNROLL for (int i = 1; i < H; i++) {
      Vec a = line[i * along], b = line[(Transposed ? H + i : N - i) * along];
      even[i] = Transposed ? a : a + b, odd[i] = Transposed ? b : a - b;
    }
    // Results f and H − f have the same terms, with those of odd i negated.
    UNROLL for (int f = 0; 2 * f <= H; f++) {
      Vec cosines[2] = {even[0], -Vec{}}, sines[2] = {-Vec{}, -Vec{}};
      UNROLL for (int i = 1; i <= H; i++) {
        if (circle.cos[f * i % N] != 0) cosines[i % 2] += even[i] * circle.cos[f * i % N];
        if (i < H && circle.sin[f * i % N] != 0) sines[i % 2] += odd[i % H] * circle.sin[f * i % N];
      }
      auto write = [&](int g, Vec c, Vec s) ALWAYS_INLINE {
        bool real = g == 0 || g == H;
        line[g * along] = Transposed && !real ? c + s : c;
        if (!real) line[(Transposed ? N - g : H + g) * along] = Transposed ? c - s : s;
      };
      write(f, cosines[0] + cosines[1], sines[1] + sines[0]);
      if (2 * f < H) write(H - f, cosines[0] - cosines[1], sines[1] - sines[0]);
    }
  }
}

template <int N = LARGEST_TILE>
LineTransform find(Index size, bool transposed) {
  if constexpr (N > 2) {
    if (size < N) return find<N - 2>(size, transposed);
  }
  return transposed ? transform<N, true> : transform<N, false>;
}

}  // namespace

LineTransform line_transform(Index size, bool transposed) { return find(size, transposed); }
