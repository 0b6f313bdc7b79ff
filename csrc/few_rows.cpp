// The forward pass for few rows, as of a single image, where repacking the weights would cost more
// than using them. The patches are built in the weights' order, and each output is a dot product.
#include "convolution.h"

namespace {

constexpr Index TILE_OUTPUTS = LANES == 16 ? 6 : 3, TILE_ROWS = 4;
constexpr Index DEPTH =
    1024;  // A tile's weights stay in the first cache, and all rows in the next.

// One row's patch for one group, as [channel][ky][kx].
template <class T>
void build_patch(const Convolution& c, const T* x, Index group, Index row, Vec* taps,
                 float* patch) {
  const Index pixel = c.groups * c.inputs, position = row % c.positions();
  const Index top = position / c.out_w * c.stride_h - c.top,
              left = position % c.out_w * c.stride_w - c.left;
  const T* image = x + row / c.positions() * c.height * c.width * pixel + group * c.inputs;
  for (Index i = 0; i < c.inputs; i += LANES) {
    Vec* tap = taps;
    for (Index y = top; y < top + c.kernel_h; y++)
      for (Index x = left; x < left + c.kernel_w; x++)
        *tap++ = y < 0 || y >= c.height || x < 0 || x >= c.width
                     ? Vec{}
                     : load(image + (y * c.width + x) * pixel + i, c.inputs - i);
    lanes_to_rows(taps, c.taps(), patch + i * c.taps(), c.taps(), c.inputs - i);
  }
}

struct Dots {
  const float* weights[TILE_OUTPUTS];
  Index depth, row_stride, sums_stride;

  // sums[row][output] += the products of `depth` elements, still spread over the lanes.
  template <int Rows>
  __attribute__((noinline)) void add(const float* patches, Vec* sums, const float* ahead) const {
    Vec tile[Rows][TILE_OUTPUTS] = {};
    auto step = [&](Index k, Index count) ALWAYS_INLINE {
      Vec rows[Rows];
      UNROLL for (int r = 0; r < Rows; r++) rows[r] = load(patches + r * row_stride + k, count);
      UNROLL for (int o = 0; o < TILE_OUTPUTS; o++) {
        const Vec weight = load(weights[o] + k, count);
        UNROLL for (int r = 0; r < Rows; r++) tile[r][o] += rows[r] * weight;
      }
    };
    Index k = 0;
    for (; k + LANES <= depth; k += LANES) prefetch(ahead + k), step(k, LANES);
    if (k < depth) step(k, depth - k);
    UNROLL for (int r = 0; r < Rows; r++) UNROLL for (int o = 0; o < TILE_OUTPUTS; o++)
        sums[r * sums_stride + o] += tile[r][o];
  }
};

}  // namespace

template <class T>
void few_rows_forward(const Convolution& c, Forward<T> t) {
  const Index rows = c.batch * c.positions(), patch = c.inputs * c.taps();
  const Index row_stride =
      round_up(patch, 2 * LANES) + LANES;  // Odd, so that rows share no cache set.
  Scratch shared;
  float* patches = shared.take<float>(c.groups * rows * row_stride);
  const Index parts = std::min(c.groups * rows, thread_count());
  parallel(parts, [&](Index part, Scratch& scratch) {
    Vec* taps = scratch.take<Vec>(c.taps());
    const Share share(c.groups * rows, parts, part);
    for (Index n = share.begin; n < share.end; n++)
      build_patch(c, t.x, n / rows, n % rows, taps, patches + n * row_stride);
  });

  // Each item reads all its group's patches, so there are no more than the threads need.
  const Index slices = std::max(ceil_div(thread_count(), c.groups), ceil_div(c.outputs, 128));
  parallel(c.groups * slices, [&](Index item, Scratch& scratch) {
    const Index group = item / slices;
    const Share share(c.outputs, slices, item % slices);
    const Index first = group * c.outputs + share.begin, count = share.end - share.begin;
    const Index width = round_up(count, TILE_OUTPUTS);
    Vec* sums = scratch.zeros<Vec>(rows * width);
    for (Index k = 0; k < patch; k += DEPTH) {
      const float *from = patches + group * rows * row_stride + k,
                  *weights = t.weight + first * patch + k;
      for (Index n = 0; n < count; n += TILE_OUTPUTS) {
        Dots dots{{}, std::min(DEPTH, patch - k), row_stride, width};
        for (Index o = 0; o < TILE_OUTPUTS; o++)
          dots.weights[o] = weights + std::min(n + o, count - 1) * patch;
        // Each tile of rows fetches the weights of one of the next outputs.
        Index r = 0, next = n + TILE_OUTPUTS;
        auto ahead = [&] { return weights + std::min(next++, n + 2 * TILE_OUTPUTS - 1) * patch; };
        for (; r + TILE_ROWS <= rows; r += TILE_ROWS)
          dots.add<TILE_ROWS>(from + r * row_stride, sums + r * width + n, ahead());
        for (; r < rows; r++) dots.add<1>(from + r * row_stride, sums + r * width + n, ahead());
      }
    }
    for (Index r = 0; r < rows; r++) {
      for (Index n = 0; n < count; n += LANES) {
        const Vec z =
            sum_lanes(sums + r * width + n, count - n) + load(t.bias + first + n, count - n);
        store(t.y + r * c.groups * c.outputs + first + n, activate(c.activation, z), count - n);
      }
    }
  });
}

template void few_rows_forward(const Convolution&, Forward<float>);
template void few_rows_forward(const Convolution&, Forward<BF16>);
