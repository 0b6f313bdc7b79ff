// Two-dimensional real Fourier transforms of small tiles, with one channel in each lane.
//
// A correlation of tiles is a sum over "bins" of real products: Σ_t g[t] · Σ_k w[k] · x[t + k]
// equals Σ_bin G[bin] · W[bin] · X[bin], each factor a linear map of its own tile. A real frequency
// is one bin. A complex one is three, by Gauss's trick: for X = a + ib, W = c + id and G = e + if,
//     Re(X · conj(W · G)) = (a − b) · c · e − (a + b) · d · f + b · (c + d) · (e + f).
// The output and both gradients each take two of these maps forwards and the third transposed.
#pragma once

#include "product.h"

constexpr Index LARGEST_TILE = 16;
// Bins are too many streams for the processor to follow, so each is fetched this far ahead.
constexpr Index SOON = 128 / sizeof(Vec);
enum class Role { INPUT, WEIGHT, OUTPUT };

// Transforms `count` lines of a tile in place; `along` and `across` are strides within it.
using LineTransform = void (*)(Vec* tile, Index along, Index across, Index count);
LineTransform line_transform(Index size, bool transposed);

// Values at [y · LARGEST_TILE + x] would alias in the cache, hence the odd stride.
struct Tile {
  static constexpr Index STRIDE = LARGEST_TILE + 1;
  Vec values[LARGEST_TILE * STRIDE];
  INLINE Vec& at(Index y, Index x) { return values[y * STRIDE + x]; }
};

// Along an axis of even size n, a transformed line holds the sums with cos(2πft/n) at f = 0 … n/2,
// and those with sin(2πft/n) at n/2 + f for f = 1 … n/2 − 1.
struct Fourier {
  Index h, w;
  Index bins = 4 + 3 * (h * w - 4) / 2;
  float scale = 1.f / (h * w);
  LineTransform rows = line_transform(w, false), columns = line_transform(h, false);
  LineTransform rows_back = line_transform(w, true), columns_back = line_transform(h, true);

  // Fills a tile with value(y, x) on its first used_h × used_w places and zeros, and transforms it.
  template <class Value>
  INLINE void analyse(Tile& tile, Index used_h, Index used_w, Value value) const {
    const Index h = this->h, w = this->w;
    for (Index y = 0; y < h; y++) {
      Index x = 0;
      if (y < used_h)
        for (; x < used_w; x++) tile.at(y, x) = value(y, x);
      for (; x < w; x++)
        *opaque(&tile.at(y, x)) = Vec{};  // Left alone, this would become a slow call of memset.
    }
    rows(tile.values, 1, Tile::STRIDE, used_h);
    columns(tile.values, Tile::STRIDE, 1, w);
  }

  // Writes the bins of PER_WORD<T> analysed tiles, which lie `gap` apart, as words `stride` vectors
  // apart.
  template <class T, Role role>
  __attribute__((flatten, noinline)) void expand(Tile* tiles, Vec* to, Index stride,
                                                 Index gap = 1) const {
    const float scale = this->scale;
    auto emit = [&](auto value) ALWAYS_INLINE {
      prefetch(to + SOON);
      *to = pack_each<T>(value);
      to += stride;
    };
    auto complex = [&](auto real_part, auto imaginary_part) ALWAYS_INLINE {
      Vec a[PER_WORD<T>], b[PER_WORD<T>];
      UNROLL for (Index p = 0; p < PER_WORD<T>; p++) {
        a[p] = real_part(tiles[p * gap]), b[p] = imaginary_part(tiles[p * gap]);
        if (role == Role::OUTPUT) a[p] *= 2 * scale, b[p] *= 2 * scale;
      }
      emit([&](Index p) { return role == Role::INPUT ? a[p] - b[p] : a[p]; });
      emit([&](Index p) { return role == Role::INPUT ? -a[p] - b[p] : b[p]; });
      emit([&](Index p) { return role == Role::INPUT ? b[p] : a[p] + b[p]; });
    };
    for_each_frequency(
        [&](Index y, Index x) {
          emit([&](Index p) {
            return tiles[p * gap].at(y, x) * (role == Role::OUTPUT ? scale : 1.f);
          });
        },
        [&](Index y, Index x, Index sine_y, Index sine_x) {
          complex([&](Tile& t) { return t.at(y, x); },
                  [&](Tile& t) { return t.at(sine_y, sine_x); });
        },
        [&](Index y, Index x, Index sine_y, Index sine_x) {
          complex([&](Tile& t) { return t.at(y, x) - t.at(sine_y, sine_x); },
                  [&](Tile& t) { return t.at(y, sine_x) + t.at(sine_y, x); });
          complex([&](Tile& t) { return t.at(y, x) + t.at(sine_y, sine_x); },
                  [&](Tile& t) { return t.at(y, sine_x) - t.at(sine_y, x); });
        });
  }

  // The transpose of `analyse` and `expand`: from bins, `stride` vectors apart, to a tile's first
  // rows.
  template <Role role>
  __attribute__((flatten, noinline)) void synthesise(const Vec* from, Index stride, Tile& tile,
                                                     Index used_h) const {
    const float scale = this->scale;
    auto complex = [&](Vec& a, Vec& b) ALWAYS_INLINE {
      Vec first = from[0], second = from[stride], third = from[2 * stride];
      UNROLL for (int n = 0; n < 3; n++) prefetch(from + n * stride + SOON);
      from += 3 * stride;
      a = role == Role::INPUT ? first - second : first + third;
      b = role == Role::INPUT ? third - first - second : second + third;
      if (role == Role::OUTPUT) a *= 2 * scale, b *= 2 * scale;
    };
    for_each_frequency(
        [&](Index y, Index x) {
          tile.at(y, x) = *from * (role == Role::OUTPUT ? scale : 1.f);
          from += stride;
        },
        [&](Index y, Index x, Index sine_y, Index sine_x) {
          complex(tile.at(y, x), tile.at(sine_y, sine_x));
        },
        [&](Index y, Index x, Index sine_y, Index sine_x) {
          Vec a, b, mirrored_a, mirrored_b;
          complex(a, b);
          complex(mirrored_a, mirrored_b);
          tile.at(y, x) = a + mirrored_a, tile.at(sine_y, sine_x) = mirrored_a - a;
          tile.at(y, sine_x) = b + mirrored_b, tile.at(sine_y, x) = b - mirrored_b;
        });
    columns_back(tile.values, Tile::STRIDE, 1, w);
    rows_back(tile.values, 1, Tile::STRIDE, used_h);
  }

 private:
  // Visits the frequencies that are real along both axes, along one, and along neither. The last
  // kind stands for two complex frequencies, (y, x) and (−y, x).
  template <class Real, class Edge, class Inner>
  INLINE void for_each_frequency(Real real, Edge edge, Inner inner) const {
    const Index half_h = h / 2, half_w = w / 2;
    for (Index y = 0; y <= half_h; y += half_h) {
      for (Index x = 0; x <= half_w; x += half_w) real(y, x);
      for (Index x = 1; x < half_w; x++) edge(y, x, y, half_w + x);
    }
    for (Index y = 1; y < half_h; y++) {
      for (Index x = 0; x <= half_w; x += half_w) edge(y, x, half_h + y, x);
      for (Index x = 1; x < half_w; x++) inner(y, x, half_h + y, half_w + x);
    }
  }
};
