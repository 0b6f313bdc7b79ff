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
    Index fitting = (256 << 10) / ((image + positions() * outputs) * element_bytes);
    return std::clamp<Index>(std::min(ceil_div(384, positions()), std::max(fitting, ceil_div(96, positions()))), 1, batch);
  }

  // Groups in a work item. Narrow ones go together, as they share the cache lines of the maps.
  Index item_groups() const { return patch * outputs <= 4096 ? groups : 1; }

  // Where the patch of a block's row (image, y, x) starts, and where an element lies within a patch.
  Index patch_start(Index row) const {
    Index position = row % positions();
    return row / positions() * image + position / out_w * stride_h * line + position % out_w * stride_w * inputs;
  }
  Index in_patch(Index element) const { return element / run * line + element % run; }

  // Where a patch's element (ky, kx, channel) lies in one output's weights (channel, ky, kx).
  Index in_weights(Index element) const { return element % inputs * taps() + element / inputs; }

  // Calls copy(offset in the padded image, offset in the map's image, count) for each run of
  // elements that the two have in common.
  template <class Copy>
  INLINE void for_each_run(Index group, Copy copy) const {
    Index rows = std::min(height, padded_h - top), columns = std::min(width, padded_w - left);
    Index pixels = groups == 1 ? std::max<Index>(columns, 1) : 1;
    for (Index y = 0; y < rows; y++)
      for (Index x = 0; x < columns; x += pixels)
        copy((y + top) * line + (x + left) * inputs, ((y * width + x) * groups + group) * inputs, pixels * inputs);
  }
  Index map_image() const { return height * width * groups * inputs; }
};
