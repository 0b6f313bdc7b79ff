// The spectral convolution's gradients. A slice is a few vectors of input channels, whose phases
// are the columns of both products.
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
  Index block = this->by_rows ? STRIP : this->block_rows(2 * bins * out_words * 4);
  // The bins of the output's gradient are the left operand of both products, in two layouts:
  // [strip of rows][bin][row][word of outputs] and [chunk of outputs][bin][word of rows][output].
  Index by_row_stride = spaced(STRIP * out_words / LANES),
        by_output_stride = spaced(block / P * CHUNK / LANES);
  Index vectors = ceil_div(inputs, LANES), span = slice_vectors(), slices = vectors / span;
  Index columns = span * phases, sums_stride = spaced(STRIP * columns);
  Panels weight_layout{columns, out_words};
  Index weight_stride = spaced(weight_layout.size());

  // A product of one column waits for its loads, so without phases vectors go together.
  Index slice_vectors() const {
    if (phases > 1 || vectors % 2) return 1;
    if (this->by_rows) return vectors % MOST_VECTORS ? 2 : MOST_VECTORS;
    return vectors >= 2 * thread_count() ? 2 : 1;
  }

  // One chunk of outputs, in the layouts that are not null. With `by_output`, it is also added to
  // the bias's gradient.
  void transform_gradient(Index first, Index rows, Index chunk, Vec* by_row, Vec* by_output,
                          Vec* bias_sums) const {
    constexpr Index VECTORS = CHUNK / LANES;
    Scratch scratch;
    Tile* tiles = scratch.take<Tile>(P * VECTORS);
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
          if (by_output) bias_sums[output / LANES] += tiles[v * P + p].at(0, 0);
        }
        if (!by_output) continue;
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
  }

  // For every bin, sums[row][column] = Σ_k left(row, k) · right[k][column].
  void multiply_bins(Left left, Index left_stride, Index rows, const Vec* right, Index right_stride,
                     Vec* sums, bool add) const {
    Panels layout{columns, left.depth};
    for (Index bin = 0; bin < bins; bin++) {
      const Vec* next = (const Vec*)left.base + left_stride;
      for (Index p = 0; p < layout.count(); p++) {
        const Vec* panel = right + bin * right_stride + layout.start(p);
        multiply<T>(left, 0, rows, panel, layout.width_of(p),
                    {sums + bin * sums_stride + p * layout.width, columns, add},
                    {p ? nullptr : next, panel + right_stride});
      }
      left.base = next;
    }
  }

  void transform_slice(Index slice, Vec* weights) const {
    Scratch scratch;
    const Index taps = this->taps(), channel = slice * span * LANES;
    Vec* kernels = scratch.take<Vec>(P * taps);
    Tile* tiles = scratch.take<Tile>(P);
    for (Index word = 0; word < out_words; word++) {
      for (Index v = 0, at = channel; v < span; v++, at += LANES) {
        for (Index p = 0; p < P; p++) {
          Index n = word / CHUNK_WORDS * CHUNK + p * CHUNK_WORDS + word % CHUNK_WORDS;
          prefetch(t.weight + ((n + 1) * inputs + at) * taps, LANES * taps);
          rows_to_lanes(t.weight + (n * inputs + at) * taps, taps, n < outputs ? inputs - at : 0,
                        taps, kernels + p * taps);
        }
        this->transform_weights(kernels, tiles, weight_stride, [&](Index phase) {
          Index column = v * phases + phase;
          return weights + weight_layout.first(column) + word * weight_layout.stride(column);
        });
      }
    }
  }

  void input_gradient(Index first, Index rows, Index slice, const Vec* by_row,
                      const Vec* weights) const {
    Scratch scratch;
    Vec* sums = scratch.take<Vec>(bins * sums_stride);
    Tile* tiles = scratch.take<Tile>(1);
    const Index *row_offsets = multiples(scratch, STRIP, out_words * 4),
                *steps = multiples(scratch, out_words, 4);
    for (Index start = 0; start < rows; start += STRIP) {
      Index count = std::min(STRIP, rows - start);
      multiply_bins({by_row + start / STRIP * bins * by_row_stride, row_offsets, steps, out_words},
                    by_row_stride, count, weights, weight_stride, sums, false);
      for (Index row = 0; row < count; row++) {
        for (Index column = 0; column < columns; column++) {
          fourier.template synthesise<Role::INPUT>(sums + row * columns + column, sums_stride,
                                                   tiles[0], fourier.h);
          write_input(first + start + row, column % phases,
                      (slice * span + column / phases) * LANES, tiles[0]);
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

  // For each chunk of outputs, writes or adds the bins of the weights' gradient to sums(chunk), and
  // then calls done(chunk).
  template <class Sums, class Done>
  void weight_gradient(Index first, Index rows, Index slice, const Vec* by_output, bool add,
                       Sums sums, Done done) const {
    Scratch scratch;
    Panels layout{columns, ceil_div(rows, P)};
    Index stride = spaced(layout.size());
    Vec* spectra = scratch.take<Vec>(bins * stride);
    Tile* tiles = scratch.take<Tile>(P);
    for (Index word = 0; word < layout.depth; word++) {
      for (Index column = 0; column < columns; column++) {
        for (Index p = 0; p < P; p++)
          this->analyse_input(tiles[p], t.x, first + word * P + p, column % phases,
                              (slice * span + column / phases) * LANES, P * this->image_size());
        fourier.template expand<T, Role::INPUT>(
            tiles, spectra + layout.first(column) + word * layout.stride(column), stride);
      }
    }
    const Index *row_offsets = multiples(scratch, CHUNK, 4),
                *steps = multiples(scratch, layout.depth, CHUNK * 4);
    for (Index chunk = 0; chunk < chunks; chunk++) {
      multiply_bins(
          {by_output + chunk * bins * by_output_stride, row_offsets, steps, layout.depth, true},
          by_output_stride, std::min(CHUNK, outputs - chunk * CHUNK), spectra, stride, sums(chunk),
          add);
      done(chunk);
    }
  }

  void write_weights(Index slice, Index chunk, const Vec* sums, bool add) const {
    Scratch scratch;
    const Index taps = this->taps();
    Vec* kernel = scratch.take<Vec>(taps);
    Tile& tile = *scratch.take<Tile>(1);
    for (Index item = 0; item < std::min(CHUNK, outputs - chunk * CHUNK) * span; item++) {
      Index n = item / span, at = (slice * span + item % span) * LANES;
      for (Index phase = 0; phase < phases; phase++) {
        auto used = this->taps_of(phase);
        fourier.template synthesise<Role::WEIGHT>(sums + item * phases + phase, sums_stride, tile,
                                                  used.rows);
        for (Index y = 0; y < used.rows; y++)
          for (Index x = 0; x < used.columns; x++) kernel[used.at(y, x)] = tile.at(y, x);
      }
      float* to = t.grad_weight + ((chunk * CHUNK + n) * inputs + at) * taps;
      prefetch(to + inputs * taps, LANES * taps);
      if (add)
        lanes_to_rows<true>(kernel, taps, to, taps, inputs - at);
      else
        lanes_to_rows(kernel, taps, to, taps, inputs - at);
    }
  }

  // Each work item owns a slice, so threads share no sums.
  void run_by_channels(Vec* bias_sums) const {
    Scratch shared;
    Vec* by_row =
        t.grad_x ? shared.take<Vec>(ceil_div(block, STRIP) * bins * by_row_stride) : nullptr;
    Vec* by_output = shared.take<Vec>(chunks * bins * by_output_stride);
    for (Index first = 0; first < this->all_rows; first += block) {
      Index rows = std::min(block, this->all_rows - first);
      parallel(chunks, [&](Index chunk, Scratch&) {
        transform_gradient(first, rows, chunk, by_row, by_output, bias_sums);
      });
      parallel(t.grad_x ? slices : 0, [&](Index item, Scratch& scratch) {
        // Neighbours may share cache lines of the input's gradient, so they do not run side by
        // side.
        const Index slice = item % 2 * ceil_div(slices, 2) + item / 2;
        Vec* weights = scratch.take<Vec>(bins * weight_stride);
        transform_slice(slice, weights);
        input_gradient(first, rows, slice, by_row, weights);
      });
      parallel(slices, [&](Index slice, Scratch& scratch) {
        Vec* sums = scratch.take<Vec>(bins * sums_stride);
        weight_gradient(
            first, rows, slice, by_output, false, [&](Index) { return sums; },
            [&](Index chunk) { write_weights(slice, chunk, sums, first > 0); });
      });
    }
  }

  // Each work item owns whole images, as their tiles overlap.
  void input_gradient_by_rows() const {
    Scratch shared;
    Vec* weights = shared.take<Vec>(slices * bins * weight_stride);
    parallel(slices, [&](Index slice, Scratch&) {
      transform_slice(slice, weights + slice * bins * weight_stride);
    });
    const Index parts = std::min(this->batch, 4 * thread_count()),
                tiles = this->all_rows / this->batch;
    parallel(parts, [&](Index part, Scratch& scratch) {
      const Share images(this->batch, parts, part);
      Vec* by_row = scratch.take<Vec>(bins * by_row_stride);
      for (Index first = images.begin * tiles; first < images.end * tiles; first += STRIP) {
        const Index rows = std::min(STRIP, images.end * tiles - first);
        for (Index chunk = 0; chunk < chunks; chunk++)
          transform_gradient(first, rows, chunk, by_row, nullptr, nullptr);
        for (Index slice = 0; slice < slices; slice++)
          input_gradient(first, rows, slice, by_row, weights + slice * bins * weight_stride);
      }
    });
  }

  // Each work item sums into bins of its own, [slice][chunk][bin], and then a bias.
  void weight_gradient_by_rows(Vec* bias_sums) const {
    const Index strips = ceil_div(this->all_rows, STRIP), parts = std::min(strips, thread_count());
    const Index piece = bins * sums_stride, bias_at = slices * chunks * piece,
                bias_vectors = chunks * CHUNK / LANES, size = bias_at + bias_vectors;
    Scratch shared;
    Vec* partial = shared.take<Vec>(parts * size);
    parallel(parts, [&](Index part, Scratch& scratch) {
      const Share share(strips, parts, part);
      Vec *sums = partial + part * size,
          *by_output = scratch.take<Vec>(chunks * bins * by_output_stride);
      zero(sums, size);
      for (Index first = share.begin * STRIP; first < share.end * STRIP; first += STRIP) {
        const Index rows = std::min(STRIP, this->all_rows - first);
        for (Index chunk = 0; chunk < chunks; chunk++)
          transform_gradient(first, rows, chunk, nullptr, by_output, sums + bias_at);
        for (Index slice = 0; slice < slices; slice++)
          weight_gradient(
              first, rows, slice, by_output, true,
              [&](Index chunk) { return sums + (slice * chunks + chunk) * piece; }, [](Index) {});
      }
    });
    parallel(slices * chunks, [&](Index item, Scratch&) {
      Vec* sums = partial + item * piece;
      for (Index part = 1; part < parts; part++)
        for (Index n = 0; n < piece; n++) sums[n] += sums[part * size + n];
      write_weights(item / chunks, item % chunks, sums, false);
    });
    for (Index n = 0; n < parts * bias_vectors; n++)
      bias_sums[n % bias_vectors] += partial[n / bias_vectors * size + bias_at + n % bias_vectors];
  }

  void run() const {
    bool covered = ((this->tiles_h - 1) * this->step_h + fourier.h) * this->stride_h - this->top >=
                       this->height &&
                   ((this->tiles_w - 1) * this->step_w + fourier.w) * this->stride_w - this->left >=
                       this->width;
    if (t.grad_x && !covered) zero(t.grad_x, this->batch * this->image_size());
    Scratch shared;
    Vec* bias_sums = shared.zeros<Vec>(chunks * CHUNK / LANES);
    if (this->by_rows && t.grad_x) input_gradient_by_rows();
    this->by_rows ? weight_gradient_by_rows(bias_sums) : run_by_channels(bias_sums);
    std::copy_n((const float*)bias_sums, outputs, t.grad_bias);
  }
};

}  // namespace

template <class T>
void spectral_backward(const Convolution& shape, Gradients<T> tensors) {
  Pass<T>{{shape}, tensors}.run();
}

template void spectral_backward(const Convolution&, Gradients<float>);
template void spectral_backward(const Convolution&, Gradients<BF16>);
