// The spectral convolution's gradients. Each work item owns one or two vectors of input channels,
// with their phases as the columns of both products, so threads share no sums.
#include "spectral.h"

namespace {

template <class T>
struct Pass : Spectral<T> {
  using S = Spectral<T>;
  using S::bins, S::CHUNK, S::CHUNK_WORDS, S::fourier, S::inputs, S::outputs, S::P, S::phases,
      S::spaced;
  // Rows of a product that are finished together, while in cache.
  static constexpr Index STRIP = CHUNK;
  Gradients<T> t;
  Index chunks = ceil_div(outputs, CHUNK), out_words = chunks * CHUNK_WORDS;
  Index block = this->block_rows(2 * bins * out_words * 4);
  // The bins of the output's gradient are the left operand of both products, in two layouts:
  // [strip of rows][bin][row][word of outputs] and [chunk of outputs][bin][word of rows][output].
  Index by_row_stride = spaced(STRIP * out_words / LANES),
        by_output_stride = spaced(block / P * CHUNK / LANES);
  // A product of one column waits for its loads, so without phases two vectors go together.
  Index vectors = ceil_div(inputs, LANES);
  Index span = phases == 1 && vectors % 2 == 0 && vectors >= 2 * thread_count() ? 2 : 1;
  Index columns = span * phases, sums_stride = spaced(STRIP * columns);

  void transform_gradient(Index first, Index rows, Vec* by_row, Vec* by_output) const {
    constexpr Index VECTORS = CHUNK / LANES;
    parallel(chunks, [&](Index chunk, Scratch& scratch) {
      Tile* tiles = scratch.take<Tile>(P * VECTORS);
      Vec* bias_sums = scratch.zeros<Vec>(VECTORS);
      for (Index row = 0; row < rows; row += P) {
        for (Index v = 0; v < VECTORS; v++) {
          Index output = chunk * CHUNK + v * LANES;
          for (Index p = 0; p < P; p++) {
            auto at = this->place(first + row + p);
            Index used_h =
                row + p < rows && output < outputs ? std::min(this->step_h, this->out_h - at.y) : 0;
            const Index start = this->output_at(at) + output, pixel = outputs,
                        line = this->out_w * pixel, count = outputs - output;
            const Index ahead = P * this->positions() * outputs;
            fourier.analyse(tiles[v * P + p], used_h, std::min(this->step_w, this->out_w - at.x),
                            [=, gradient = t.output](Index y, Index x) {
                              gradient.fetch(start + y * line + x * pixel + ahead);
                              return gradient.read(start + y * line + x * pixel, count);
                            });
            bias_sums[v] += tiles[v * P + p].at(0, 0);
          }
          Vec* to = by_output + chunk * bins * by_output_stride + row / P * VECTORS + v;
          fourier.template expand<T, Role::OUTPUT>(tiles + v * P, to, by_output_stride);
        }
        for (Index r = row; by_row && r < std::min(row + P, rows); r++) {
          for (Index v = 0; v < VECTORS / P; v++) {
            Vec* to = by_row + r / STRIP * bins * by_row_stride +
                      (r % STRIP * out_words + chunk * CHUNK_WORDS) / LANES + v;
            fourier.template expand<T, Role::OUTPUT>(tiles + v * P + r - row, to, by_row_stride,
                                                     VECTORS);
          }
        }
      }
      for (Index v = 0, n = chunk * CHUNK; v < VECTORS && n < outputs; v++, n += LANES)
        store(t.grad_bias + n, bias_sums[v] + (first ? load(t.grad_bias + n, outputs - n) : Vec{}),
              outputs - n);
    });
  }

  // For every bin, sums[row][column] = Σ_k left(row, k) · right[k][column].
  void multiply_bins(Left left, Index left_stride, Index rows, const Vec* right, Index right_stride,
                     Vec* sums) const {
    Panels layout{columns, left.depth};
    for (Index bin = 0; bin < bins; bin++) {
      const Vec* next = (const Vec*)left.base + left_stride;
      for (Index p = 0; p < layout.count(); p++) {
        const Vec* panel = right + bin * right_stride + layout.start(p);
        multiply<T>(left, 0, rows, panel, layout.width_of(p),
                    {sums + bin * sums_stride + p * layout.width, columns},
                    {p ? nullptr : next, panel + right_stride});
      }
      left.base = next;
    }
  }

  void input_gradient(Index first, Index rows, Index channel, const Vec* by_row) const {
    Scratch scratch;
    Panels layout{columns, out_words};
    Index taps = this->taps(), stride = spaced(layout.size());
    Vec *weights = scratch.take<Vec>(bins * stride), *sums = scratch.take<Vec>(bins * sums_stride),
        *kernels = scratch.take<Vec>(P * taps);
    Tile* tiles = scratch.take<Tile>(P);
    for (Index word = 0; word < out_words; word++) {
      for (Index v = 0, at = channel; v < span; v++, at += LANES) {
        for (Index p = 0; p < P; p++) {
          Index n = word / CHUNK_WORDS * CHUNK + p * CHUNK_WORDS + word % CHUNK_WORDS;
          prefetch(t.weight + ((n + 1) * inputs + at) * taps, LANES * taps);
          rows_to_lanes(t.weight + (n * inputs + at) * taps, taps, n < outputs ? inputs - at : 0,
                        taps, kernels + p * taps);
        }
        this->transform_weights(kernels, tiles, stride, [&](Index phase) {
          Index column = v * phases + phase;
          return weights + layout.first(column) + word * layout.stride(column);
        });
      }
    }
    const Index *row_offsets = multiples(scratch, STRIP, out_words * 4),
                *steps = multiples(scratch, out_words, 4);
    for (Index start = 0; start < rows; start += STRIP) {
      Index count = std::min(STRIP, rows - start);
      multiply_bins({by_row + start / STRIP * bins * by_row_stride, row_offsets, steps, out_words},
                    by_row_stride, count, weights, stride, sums);
      for (Index row = 0; row < count; row++) {
        for (Index column = 0; column < columns; column++) {
          fourier.template synthesise<Role::INPUT>(sums + row * columns + column, sums_stride,
                                                   tiles[0], fourier.h);
          write_input(first + start + row, column % phases, channel + column / phases * LANES,
                      tiles[0]);
        }
      }
    }
  }

  // Tiles overlap: where one above or to the left has written, this one adds.
  void write_input(Index row, Index phase, Index channel, Tile& tile) const {
    auto at = this->place(row);
    Index shared_h = at.y ? fourier.h - this->step_h : 0,
          shared_w = at.x ? fourier.w - this->step_w : 0;
    const auto w = this->window(at, phase);
    const Index count = inputs - channel, ahead = this->image_size();
    T* grad_x = t.grad_x + channel;
    for (Index y = w.begin_y; y < w.end_y; y++) {
      for (Index x = w.begin_x; x < w.end_x; x++) {
        T* to = grad_x + w.at(y, x);
        prefetch(to + ahead);
        store(to, y < shared_h || x < shared_w ? tile.at(y, x) + load(to, count) : tile.at(y, x),
              count);
      }
    }
  }

  void weight_gradient(Index first, Index rows, Index channel, const Vec* by_output) const {
    Scratch scratch;
    Panels layout{columns, ceil_div(rows, P)};
    Index taps = this->taps(), stride = spaced(layout.size());
    Vec *spectra = scratch.take<Vec>(bins * stride), *sums = scratch.take<Vec>(bins * sums_stride),
        *kernel = scratch.take<Vec>(taps);
    Tile* tiles = scratch.take<Tile>(P);
    for (Index word = 0; word < layout.depth; word++) {
      for (Index column = 0; column < columns; column++) {
        for (Index p = 0; p < P; p++)
          this->analyse_input(tiles[p], t.x, first + word * P + p, column % phases,
                              channel + column / phases * LANES, P * this->image_size());
        fourier.template expand<T, Role::INPUT>(
            tiles, spectra + layout.first(column) + word * layout.stride(column), stride);
      }
    }
    const Index *row_offsets = multiples(scratch, CHUNK, 4),
                *steps = multiples(scratch, layout.depth, CHUNK * 4);
    for (Index chunk = 0; chunk < chunks; chunk++) {
      Index count = std::min(CHUNK, outputs - chunk * CHUNK);
      multiply_bins(
          {by_output + chunk * bins * by_output_stride, row_offsets, steps, layout.depth, true},
          by_output_stride, count, spectra, stride, sums);
      for (Index item = 0; item < count * span; item++) {
        Index n = item / span, at = channel + item % span * LANES;
        for (Index phase = 0; phase < phases; phase++) {
          auto used = this->taps_of(phase);
          fourier.template synthesise<Role::WEIGHT>(sums + item * phases + phase, sums_stride,
                                                    tiles[0], used.rows);
          for (Index y = 0; y < used.rows; y++)
            for (Index x = 0; x < used.columns; x++) kernel[used.at(y, x)] = tiles[0].at(y, x);
        }
        float* to = t.grad_weight + ((chunk * CHUNK + n) * inputs + at) * taps;
        prefetch(to + inputs * taps, LANES * taps);
        if (first)
          lanes_to_rows<true>(kernel, taps, to, taps, inputs - at);
        else
          lanes_to_rows(kernel, taps, to, taps, inputs - at);
      }
    }
  }

  void run() const {
    bool covered = ((this->tiles_h - 1) * this->step_h + fourier.h) * this->stride_h - this->top >=
                       this->height &&
                   ((this->tiles_w - 1) * this->step_w + fourier.w) * this->stride_w - this->left >=
                       this->width;
    if (t.grad_x && !covered) zero(t.grad_x, this->batch * this->image_size());
    Scratch shared;
    Vec* by_row =
        t.grad_x ? shared.take<Vec>(ceil_div(block, STRIP) * bins * by_row_stride) : nullptr;
    Vec* by_output = shared.take<Vec>(chunks * bins * by_output_stride);
    for (Index first = 0; first < this->all_rows; first += block) {
      Index rows = std::min(block, this->all_rows - first);
      transform_gradient(first, rows, by_row, by_output);
      Index items = vectors / span, half = ceil_div(items, 2);
      // Neighbouring vectors may share cache lines of the input's gradient, so they do not run side
      // by side.
      auto channel = [&](Index item) { return (item % 2 * half + item / 2) * span * LANES; };
      if (t.grad_x)
        parallel(items,
                 [&](Index item, Scratch&) { input_gradient(first, rows, channel(item), by_row); });
      parallel(items, [&](Index item, Scratch&) {
        weight_gradient(first, rows, item * span * LANES, by_output);
      });
    }
  }
};

}  // namespace

template <class T>
void spectral_backward(const Convolution& shape, Gradients<T> tensors) {
  Pass<T>{{shape}, tensors}.run();
}

template void spectral_backward(const Convolution&, Gradients<float>);
template void spectral_backward(const Convolution&, Gradients<BF16>);
