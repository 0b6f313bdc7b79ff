// The direct convolution's gradients, both from one reading of the output's gradient.
#include "direct.h"

namespace {

template <class T>
struct Backward : Direct {
  static constexpr Index P = PER_WORD<T>, STRIP = STRIP_ROWS<T>;
  Gradients<T> t;
  // The weights' gradient sums over rows, so its words pair the same position of two images.
  Index images = round_up(block_images(4), P), pair_rows = images / P * positions();
  // The input's gradient is a patch for each row, every kernel row of it in whole vectors.
  Index run_vectors = ceil_div(run, LANES);
  Panels weight_layout{kernel_h * run_vectors, ceil_div(outputs, P)};
  Index sums_size =
      (patch + 1) * out_vectors;  // The weights' gradient [patch][outputs], then the bias's.

  void pack_weights(Vec* packed) const {
    constexpr Index WORDS = 16;
    Index chunks = ceil_div(weight_layout.depth, WORDS), padded = taps() * inputs + LANES;
    parallel(groups * chunks, [&](Index item, Scratch& scratch) {
      Index group = item / chunks, begin = item % chunks * WORDS,
            end = std::min(begin + WORDS, weight_layout.depth);
      float* reordered = scratch.take<float>(P * padded);
      Vec* lanes = scratch.take<Vec>(taps());
      for (Index k = begin; k < end; k++) {
        Index present = std::min(P, outputs - k * P);
        for (Index p = 0; p < present; p++) {
          for (Index i = 0; i < inputs; i += LANES) {
            rows_to_lanes(t.weight + (group * outputs + k * P + p) * patch + i * taps(), taps(),
                          inputs - i, taps(), lanes);
            for (Index tap = 0; tap < taps(); tap++)
              store(reordered + p * padded + tap * inputs + i, lanes[tap], inputs - i);
          }
        }
        for (Index ky = 0, v = 0; ky < kernel_h; ky++) {
          for (Index e = 0; e < run; e += LANES, v++) {
            packed[group * weight_layout.size() + weight_layout.first(v) +
                   k * weight_layout.stride(v)] = pack_each<T>([&](Index p) {
              return p < present ? load(reordered + p * padded + ky * run + e, run - e) : Vec{};
            });
          }
        }
      }
    });
  }

  // Reads a block of the output's gradient into `panels`, for the weights' gradient, and into
  // `rows` [row][outputs] unless that is null, for the input's. Adds it to the bias's gradient.
  void read_gradient(Index group, Index first, Index count, Panels layout, Vec* panels, T* rows,
                     Vec* bias_sums) const {
    const Index outputs = this->outputs, all = groups * outputs, row_size = out_vectors * LANES,
                positions = this->positions();
    const Index start = first * positions * all + group * outputs, ahead = lookahead(all);
    const OutputGradient<T> output = t.output;
    for (Index n = 0, k = 0; n < count; n += P) {
      for (Index position = 0; position < positions; position++, k++) {
        for (Index v = 0; v < layout.vectors; v++) {
          Vec total{};
          panels[layout.first(v) + k * layout.stride(v)] = pack_each<T>([&](Index p) ALWAYS_INLINE {
            if (n + p >= count) return Vec{};
            Index row = (n + p) * positions + position, at = start + row * all + v * LANES;
            output.fetch(at + ahead);
            Vec grad = output.read(at, outputs - v * LANES);
            if (rows) store(rows + row * row_size + v * LANES, grad);
            total += grad;
            return grad;
          });
          bias_sums[v] += total;
        }
      }
    }
  }

  // The padding of `words` is already zero, and stays so.
  void read_input(Index group, Index first, Index count, float* words) const {
    const Index image = this->image, map_image = this->map_image(),
                ahead = lookahead(groups * inputs);
    const T* x = t.x + first * map_image;
    for_each_vector(group, count, P, [=](Index n, Index padded, Index plain, Index length) {
      Vec word = pack_each<T>([&](Index p) {
        prefetch(x + (n + p) * map_image + plain + ahead);
        return n + p < count ? load(x + (n + p) * map_image + plain, length) : Vec{};
      });
      store(words + n / P * image + padded, word, length);
    });
  }

  // Multiplies each row's gradient into a patch, and adds the overlapping patches up.
  void input_gradient(Index group, Index first, Index count, const Left& rows, const Vec* weights,
                      const Index* starts, float* sums) const {
    Vec strip[STRIP * MOST_VECTORS];
    zero(sums, count * image + LANES);
    for (Index p = 0; p < weight_layout.count(); p++) {
      Index vectors = weight_layout.width_of(p), offsets[MOST_VECTORS];
      for (Index v = 0; v < vectors; v++) {
        Index column = p * weight_layout.width + v;
        offsets[v] = column / run_vectors * line + column % run_vectors * LANES;
      }
      for (Index row = 0; row < count * positions(); row += STRIP) {
        Index end = std::min(row + STRIP, count * positions());
        multiply<T>(rows, row, end, weights + weight_layout.start(p), vectors, {strip, vectors});
        for (Index r = row; r < end; r++) {
          for (Index v = 0; v < vectors; v++) {
            float* to = sums + starts[r] / 4 + offsets[v];
            store(to, load(to) + strip[(r - row) * vectors + v]);
          }
        }
      }
    }
    const Index image = this->image, map_image = this->map_image(),
                ahead = lookahead(groups * inputs);
    T* grad_x = t.grad_x + first * map_image;
    for_each_vector(group, count, 1, [=](Index n, Index padded, Index plain, Index length) {
      prefetch(grad_x + n * map_image + plain + ahead);
      store(grad_x + n * map_image + plain, load(sums + n * image + padded), length);
    });
  }

  void write_parameters(const Vec* partial, Index parts) const {
    Scratch shared;
    const Index* order = table(shared, patch, [&](Index element) { return in_weights(element); });
    parallel(groups * out_vectors, [&](Index item, Scratch& scratch) {
      Index group = item / out_vectors, v = item % out_vectors, first = group * outputs + v * LANES;
      Panels layout{out_vectors, patch + 1};
      auto total = [&, from = partial + group * sums_size](Index at) {
        Vec sum = from[at];
        for (Index part = 1; part < parts; part++) sum += from[part * groups * sums_size + at];
        return sum;
      };
      Vec* lanes = scratch.take<Vec>(patch);
      for (Index e = 0, at = layout.first(v); e < patch; e++, at += layout.stride(v))
        lanes[order[e]] = total(at);
      lanes_to_rows(lanes, patch, t.grad_weight + first * patch, patch, outputs - v * LANES);
      store(t.grad_bias + first, total(layout.first(v) + patch * layout.stride(v)),
            outputs - v * LANES);
    });
  }

  void run_all() const {
    Scratch shared;
    Vec* weights = t.grad_x ? shared.take<Vec>(groups * weight_layout.size()) : nullptr;
    if (t.grad_x) pack_weights(weights);
    if (t.grad_x && (padded_h - top < height || padded_w - left < width))
      zero(t.grad_x, batch * map_image());

    // Each part of the batch sums into a gradient of its own; more parts even out the threads'
    // load.
    Index span = item_groups(), sets = groups / span, blocks = ceil_div(batch, images);
    Index parts = std::min(blocks, ceil_div(thread_count() * (sums_size <= 8192 ? 4 : 1), sets));
    Vec* partial = shared.take<Vec>(parts * groups * sums_size);
    Panels sums_layout{out_vectors, patch + 1};
    const Index* starts =
        table(shared, images * positions(), [&](Index row) { return patch_start(row) * 4; });
    const Index* elements =
        table(shared, patch, [&](Index element) { return in_patch(element) * 4; });
    const Index* grad_rows =
        multiples(shared, images * positions(), out_vectors * LANES * sizeof(T));
    const Index* words = multiples(shared, weight_layout.depth, 4);

    parallel(sets * parts, [&](Index item, Scratch& scratch) {
      Index set = item / parts, part = item % parts;
      float* input = scratch.zeros<float>(images / P * image);
      Vec *panels = scratch.take<Vec>(pair_rows * out_vectors),
          *bias_sums = scratch.take<Vec>(out_vectors);
      T* rows = t.grad_x ? scratch.take<T>(images * positions() * out_vectors * LANES) : nullptr;
      float* input_sums = t.grad_x ? scratch.take<float>(images * image + LANES) : nullptr;
      Share share(blocks, parts, part);
      for (Index block = share.begin; block < share.end; block++) {
        Index first = block * images, count = std::min(images, batch - first);
        Panels layout{out_vectors, ceil_div(count, P) * positions()};
        for (Index group = set * span; group < (set + 1) * span; group++) {
          Vec* sums = partial + (part * groups + group) * sums_size;
          bool add = block > share.begin;
          zero(bias_sums, out_vectors);
          read_gradient(group, first, count, layout, panels, rows, bias_sums);
          read_input(group, first, count, input);
          for (Index p = 0; p < layout.count(); p++) {
            Index vectors = layout.width_of(p);
            Vec *to = sums + sums_layout.start(p), *bias = to + patch * vectors;
            multiply<T>({input, elements, starts, layout.depth, true}, 0, patch,
                        panels + layout.start(p), vectors, {to, vectors, add});
            for (Index v = 0; v < vectors; v++)
              bias[v] = bias_sums[p * layout.width + v] + (add ? bias[v] : Vec{});
          }
          if (!t.grad_x) continue;
          input_gradient(group, first, count, {rows, grad_rows, words, weight_layout.depth},
                         weights + group * weight_layout.size(), starts, input_sums);
        }
      }
    });
    write_parameters(partial, parts);
  }
};

}  // namespace

template <class T>
void direct_backward(const Convolution& shape, Gradients<T> tensors) {
  Backward<T>{{shape}, tensors}.run_all();
}

template void direct_backward(const Convolution&, Gradients<float>);
template void direct_backward(const Convolution&, Gradients<BF16>);
