// The direct convolution works on a few images of one group at a time, copied with their padding
// into a buffer that stays in cache. There, one kernel row of a patch is one run of memory.
#pragma once

#include "convolution.h"

struct Direct : Convolution {
  Index padded_h = (out_h - 1) * stride_h + kernel_h, padded_w = (out_w - 1) * stride_w + kernel_w;
  Index line = padded_w * inputs, image = padded_h * line;  // Elements of a padded row and image.
  Index run = kernel_w * inputs, patch = kernel_h * run;
  Index out_vectors = ceil_div(outputs, LANES);

  // Images in a block: enough rows to pay for reading the weights, while the block stays in cache.
  Index block_images(Index element_bytes) const {
    Index fitting = (256 << 10) / ((image + positions() * outputs) * item_groups() * element_bytes);
    return std::clamp<Index>(
        std::min(ceil_div(384, positions()), std::max(fitting, ceil_div(96, positions()))), 1,
        batch);
  }

  // Groups in a work item. Narrow ones go together, as they share the cache lines of the maps.
  Index item_groups() const { return patch * outputs <= 4096 ? groups : 1; }

  // Where the patch of a block's row (image, y, x) starts, and where an element lies within a
  // patch.
  Index patch_start(Index row) const {
    Index position = row % positions();
    return row / positions() * image + position / out_w * stride_h * line +
           position % out_w * stride_w * inputs;
  }
  Index in_patch(Index element) const { return element / run * line + element % run; }

  // Where a patch's element (ky, kx, channel) lies in one output's weights (channel, ky, kx).
  Index in_weights(Index element) const { return element % inputs * taps() + element / inputs; }

  // Calls copy(n, offset in the padded image, offset in the map's image, count) for each vector
  // that the two have in common, for images n = 0, step, … below `images`.
  template <class Copy>
  INLINE void for_each_vector(Index group, Index images, Index step, Copy copy) const {
    const Index rows = std::min(height, padded_h - top), columns = std::min(width, padded_w - left);
    // One group's channels of neighbouring pixels are neighbours only if it is the only group.
    const Index runs = groups == 1 ? 1 : columns, length = groups == 1 ? columns * inputs : inputs;
    const Index pixel = groups * inputs, map_line = width * pixel, line = this->line;
    const Index padded = top * line + left * inputs, plain = group * inputs;
    for (Index n = 0; n < images; n += step)
      for (Index y = 0; y < rows; y++)
        for (Index x = 0; x < runs; x++)
          for (Index i = 0; i < length; i += LANES)
            copy(n, padded + y * line + x * length + i, plain + y * map_line + x * pixel + i,
                 length - i);
  }
  Index map_image() const { return height * width * groups * inputs; }
  // How far ahead of a map with this many channels to fetch: whole pixels, to stay within a group.
  static Index lookahead(Index channels) { return std::max<Index>(16, 2048 / channels) * channels; }
};
