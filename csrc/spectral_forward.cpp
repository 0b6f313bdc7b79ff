// The spectral convolution's forward pass.
#include "spectral.h"

namespace {

template <class T>
struct Pass : Spectral<T> {
  using S = Spectral<T>;
  using S::bins, S::CHUNK, S::CHUNK_WORDS, S::fourier, S::inputs, S::outputs, S::P, S::phases;
  Forward<T> t;
  Index chunks = ceil_div(inputs, CHUNK), depth = phases * CHUNK_WORDS, row_vectors = depth / LANES;

  // The bins of one chunk of one row, as [bin][phase][word].
  void transform_input(Index row, Index chunk, Tile* tiles, Vec* to, Index bin_stride) const {
    for (Index phase = 0; phase < phases; phase++) {
      for (Index word = 0; word < CHUNK_WORDS; word += LANES, to++) {
        for (Index p = 0; p < P; p++)
          this->analyse_input(tiles[p], t.x, row, phase, chunk * CHUNK + p * CHUNK_WORDS + word,
                              CHUNK);
        fourier.template expand<T, Role::INPUT>(tiles, to, bin_stride);
      }
    }
  }

  // One chunk of inputs for `vectors` vectors of outputs, as a panel [phase][word][vectors] for
  // each bin.
  void transform_chunk(Index chunk, Index output, Index vectors, Vec* kernels, Tile* tiles,
                       Vec* panels, Index bin_stride) const {
    Index taps = this->taps();
    for (Index word = 0; word < CHUNK_WORDS; word++) {
      for (Index v = 0; v < vectors; v++) {
        for (Index p = 0; p < P; p++) {
          Index n = output + v * LANES, channel = chunk * CHUNK + p * CHUNK_WORDS + word;
          for (Index lane = 0; lane < LANES; lane++)
            prefetch(t.weight + ((n + lane) * inputs + channel + 1) * taps, taps);
          rows_to_lanes(t.weight + (n * inputs + channel) * taps, inputs * taps,
                        channel < inputs ? outputs - n : 0, taps, kernels + p * taps);
        }
        this->transform_weights(kernels, tiles, bin_stride, [&](Index phase) {
          return panels + (phase * CHUNK_WORDS + word) * vectors + v;
        });
      }
    }
  }

  void write_output(Index row, Index output, const Vec* sums, Index bin_stride, Tile& tile) const {
    auto at = this->place(row);
    Index used_h = std::min(this->step_h, this->out_h - at.y),
          used_w = std::min(this->step_w, this->out_w - at.x);
    fourier.template synthesise<Role::OUTPUT>(sums, bin_stride, tile, used_h);
    Vec bias = load(t.bias + output, outputs - output);
    const Index pixel = outputs, line = this->out_w * pixel, count = outputs - output;
    const Activation activation = this->activation;
    T* to = t.y + this->output_at(at) + output;
    for (Index y = 0; y < used_h; y++)
      for (Index x = 0; x < used_w; x++)
        store(to + y * line + x * pixel, activate(activation, tile.at(y, x) + bias), count);
  }

  void run_by_rows() const {
    constexpr Index STRIP = STRIP_ROWS<T>;
    const Panels layout{ceil_div(outputs, LANES), chunks * depth};
    const Index weight_stride = S::spaced(layout.size()), row_size = chunks * row_vectors;
    const Index input_stride = S::spaced(STRIP * row_size),
                sums_stride = S::spaced(STRIP * layout.width);
    Scratch shared;
    Vec* weights = shared.take<Vec>(bins * weight_stride);
    parallel(layout.count() * chunks, [&](Index item, Scratch& scratch) {
      Index p = item / chunks, chunk = item % chunks, vectors = layout.width_of(p);
      transform_chunk(chunk, p * layout.width * LANES, vectors, scratch.take<Vec>(P * this->taps()),
                      scratch.take<Tile>(P), weights + layout.start(p) + chunk * depth * vectors,
                      weight_stride);
    });
    const Index *row_offsets = multiples(shared, STRIP, layout.depth * 4),
                *steps = multiples(shared, layout.depth, 4);
    parallel(ceil_div(this->all_rows, STRIP), [&](Index strip, Scratch& scratch) {
      const Index first = strip * STRIP, rows = std::min(STRIP, this->all_rows - first);
      Vec *spectra = scratch.take<Vec>(bins * input_stride),
          *sums = scratch.take<Vec>(bins * sums_stride);
      Tile* tiles = scratch.take<Tile>(P);
      for (Index n = 0; n < rows * chunks; n++)
        transform_input(first + n / chunks, n % chunks, tiles, spectra + n * row_vectors,
                        input_stride);
      for (Index p = 0; p < layout.count(); p++) {
        const Index vectors = layout.width_of(p);
        for (Index bin = 0; bin < bins; bin++) {
          const Vec* panel = weights + bin * weight_stride + layout.start(p);
          multiply<T>({spectra + bin * input_stride, row_offsets, steps, layout.depth}, 0, rows,
                      panel, vectors, {sums + bin * sums_stride, vectors},
                      {nullptr, panel + weight_stride});
        }
        for (Index n = 0; n < rows * vectors; n++)
          write_output(first + n / vectors, (p * layout.width + n % vectors) * LANES, sums + n,
                       sums_stride, tiles[0]);
      }
    });
  }

  void run_by_channels() const {
    constexpr Index ROWS = 4;  // Transformed by one work item.
    Index block = this->block_rows(bins * chunks * depth * 4),
          input_stride = S::spaced(block * row_vectors);
    Index out_vectors = ceil_div(outputs, LANES), width = out_vectors >= 2 * thread_count() ? 2 : 1;
    Scratch shared;
    Vec* spectra = shared.take<Vec>(chunks * bins * input_stride);
    const Index *row_offsets = multiples(shared, block, depth * 4),
                *steps = multiples(shared, depth, 4);
    for (Index first = 0; first < this->all_rows; first += block) {
      Index rows = std::min(block, this->all_rows - first);
      parallel(ceil_div(rows, ROWS), [&](Index item, Scratch& scratch) {
        Tile* tiles = scratch.take<Tile>(P);
        for (Index chunk = 0; chunk < chunks; chunk++)
          for (Index row = item * ROWS; row < std::min(rows, (item + 1) * ROWS); row++)
            transform_input(first + row, chunk, tiles,
                            spectra + chunk * bins * input_stride + row * row_vectors,
                            input_stride);
      });
      parallel(ceil_div(out_vectors, width), [&](Index item, Scratch& scratch) {
        Index output = item * width * LANES, vectors = std::min(width, out_vectors - item * width);
        Index panel_stride = S::spaced(depth * vectors), sums_stride = S::spaced(rows * vectors);
        Vec *panels = scratch.take<Vec>(bins * panel_stride),
            *sums = scratch.take<Vec>(bins * sums_stride);
        Vec* kernels = scratch.take<Vec>(P * this->taps());
        Tile* tiles = scratch.take<Tile>(P);
        for (Index chunk = 0; chunk < chunks; chunk++) {
          transform_chunk(chunk, output, vectors, kernels, tiles, panels, panel_stride);
          for (Index bin = 0; bin < bins; bin++) {
            const Vec* left = spectra + (chunk * bins + bin) * input_stride;
            multiply<T>({left, row_offsets, steps, depth}, 0, rows, panels + bin * panel_stride,
                        vectors, {sums + bin * sums_stride, vectors, chunk > 0},
                        {left + input_stride, panels + (bin + 1) * panel_stride});
          }
        }
        for (Index row = 0; row < rows; row++)
          for (Index v = 0; v < vectors; v++)
            write_output(first + row, output + v * LANES, sums + row * vectors + v, sums_stride,
                         tiles[0]);
      });
    }
  }
};

}  // namespace

template <class T>
void spectral_forward(const Convolution& shape, Forward<T> tensors) {
  const Pass<T> pass{{shape}, tensors};
  shape.by_rows ? pass.run_by_rows() : pass.run_by_channels();
}

template void spectral_forward(const Convolution&, Forward<float>);
template void spectral_forward(const Convolution&, Forward<BF16>);
