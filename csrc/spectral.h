// The spectral convolution, for large kernels and one group.
//
// Split by the remainders of row and column, a strided convolution is a sum of unstrided ones with
// small kernels, one for each "phase". Tiles of those go through the Fourier transform, which
// leaves one matrix product [rows × phases·inputs] · [phases·inputs × outputs] for each bin. A row
// is one tile of one image.
//
// The work is divided in one of two ways. By channels, a large block of rows is transformed, and
// then the weights a slice at a time. By rows, the weights are transformed whole, which they must
// be few enough for, and then a strip of rows goes through every stage while it is in cache.
#pragma once

#include "convolution.h"
#include "fourier.h"

template <class T>
struct Spectral : Convolution {
  static constexpr Index P = PER_WORD<T>;
  // Channels are taken in chunks; a word pairs channel c with c + CHUNK / 2.
  static constexpr Index CHUNK = 32, CHUNK_WORDS = CHUNK / P;

  Fourier fourier{tile_h, tile_w};
  Index bins = fourier.bins, phases = stride_h * stride_w;
  // The outputs of a tile, along each axis.
  Index step_h = tile_h - ceil_div(kernel_h, stride_h) + 1,
        step_w = tile_w - ceil_div(kernel_w, stride_w) + 1;
  Index tiles_h = ceil_div(out_h, step_h), tiles_w = ceil_div(out_w, step_w),
        all_rows = batch * tiles_h * tiles_w;

  // Rows are taken in equal blocks, which bounds the scratch memory.
  Index block_rows(Index bytes_for_each_row) const {
    Index most = std::clamp<Index>((96 << 20) / bytes_for_each_row, 32, 256);
    return round_up(ceil_div(all_rows, ceil_div(all_rows, most)), P);
  }

  // Scattered writes go to every bin at once, so bins must not lie a power of two apart.
  static Index spaced(Index vectors) {
    return round_up(vectors, 128 / sizeof(Vec)) + 64 / sizeof(Vec);
  }

  struct Place {
    Index image, y, x;  // The tile's first output.
  };
  Place place(Index row) const {
    return {row / (tiles_h * tiles_w), row / tiles_w % tiles_h * step_h, row % tiles_w * step_w};
  }
  Index output_at(Place tile) const {
    return ((tile.image * out_h + tile.y) * out_w + tile.x) * outputs;
  }

  // Where one phase of a tile lies in the input. Outside the ranges of y and x lies padding.
  struct Window {
    Index origin, along_y, along_x, begin_y, end_y, begin_x, end_x;
    INLINE Index at(Index y, Index x) const { return origin + y * along_y + x * along_x; }
  };
  Window window(Place tile, Index phase) const {
    Index y = tile.y * stride_h + phase / stride_w - top,
          x = tile.x * stride_w + phase % stride_w - left;
    auto within = [](Index distance, Index stride, Index size) {
      return std::min(ceil_div(std::max<Index>(distance, 0), stride), size);
    };
    return {((tile.image * height + y) * width + x) * inputs,
            stride_h * width * inputs,
            stride_w * inputs,
            within(-y, stride_h, tile_h),
            within(height - y, stride_h, tile_h),
            within(-x, stride_w, tile_w),
            within(width - x, stride_w, tile_w)};
  }

  // `ahead` is the distance to the elements that will be read soon.
  void analyse_input(Tile& tile, const T* input, Index row, Index phase, Index channel,
                     Index ahead) const {
    const Window w = window(place(row), phase);
    const Index count = inputs - channel;
    fourier.analyse(
        tile, row < all_rows && count > 0 ? w.end_y : 0, w.end_x, [=](Index y, Index x) {
          prefetch(input + w.at(y, x) + channel + ahead);
          return y < w.begin_y || x < w.begin_x ? Vec{} : load(input + w.at(y, x) + channel, count);
        });
  }
  Index image_size() const { return height * width * inputs; }

  // One phase's taps: `rows` × `columns` of them, from `first` among the kernel's.
  struct Taps {
    Index rows, columns, first, along_y, along_x;
    INLINE Index at(Index y, Index x) const { return first + y * along_y + x * along_x; }
  };
  Taps taps_of(Index phase) const {
    Index y = phase / stride_w, x = phase % stride_w;
    return {ceil_div(kernel_h - y, stride_h), ceil_div(kernel_w - x, stride_w), y * kernel_w + x,
            stride_h * kernel_w, stride_w};
  }

  // Writes the bins of P kernels, one for each lane of `kernels` [P][taps], for every phase.
  template <class Destination>
  void transform_weights(const Vec* kernels, Tile* tiles, Index bin_stride,
                         Destination destination) const {
    for (Index phase = 0; phase < phases; phase++) {
      Taps used = taps_of(phase);
      for (Index p = 0; p < P; p++)
        fourier.analyse(tiles[p], used.rows, used.columns,
                        [used, kernel = kernels + p * taps()](Index y, Index x) {
                          return kernel[used.at(y, x)];
                        });
      fourier.expand<T, Role::WEIGHT>(tiles, destination(phase), bin_stride);
    }
  }
};
