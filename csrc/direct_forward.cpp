// The direct convolution's forward pass.
#include "direct.h"

namespace {

// The padding of `to` is already zero, and stays so.
template <class T>
void copy_padded(const Direct& c, const T* x, Index group, Index first, Index images, T* to) {
  const Index image = c.image, map_image = c.map_image(), ahead = c.lookahead(c.groups * c.inputs);
  c.for_each_vector(group, images, 1, [=](Index n, Index padded, Index plain, Index count) {
    const T* from = x + (first + n) * map_image + plain;
    prefetch(from + ahead);
    store(to + n * image + padded, load(from, count), count);
  });
}

// Each kernel row is padded to whole words with a zero weight.
template <class T>
void pack_weights(const Direct& c, const float* weight, Panels layout, Vec* packed) {
  Scratch shared;
  const Index* order = table(shared, c.patch, [&](Index element) { return c.in_weights(element); });
  parallel(c.groups * c.out_vectors, [&](Index item, Scratch& scratch) {
    Index group = item / c.out_vectors, v = item % c.out_vectors, stride = layout.stride(v);
    Vec *lanes = scratch.take<Vec>(c.patch), *to = packed + group * layout.size() + layout.first(v);
    rows_to_lanes(weight + (group * c.outputs + v * LANES) * c.patch, c.patch,
                  c.outputs - v * LANES, c.patch, lanes);
    for (Index ky = 0; ky < c.kernel_h; ky++)
      for (Index e = 0; e < c.run; e += PER_WORD<T>, to += stride)
        *to = pack_each<T>(
            [&](Index p) { return e + p < c.run ? lanes[order[ky * c.run + e + p]] : Vec{}; });
  });
}

template <class T>
void write_strip(Activation activation, const Vec* sums, const Vec* bias, Index rows, Index vectors,
                 T* out, Index stride, Index columns) {
  for (Index r = 0; r < rows; r++)
    for (Index v = 0; v < vectors; v++)
      store(out + r * stride + v * LANES, activate(activation, sums[r * vectors + v] + bias[v]),
            columns - v * LANES);
}

}  // namespace

template <class T>
void direct_forward(const Convolution& shape, Forward<T> t) {
  constexpr Index STRIP = STRIP_ROWS<T>;
  const Direct c{shape};
  const Index rows = c.batch * c.positions();
  if (rows <= std::min<Index>(c.outputs, 64) && c.patch >= 256) return few_rows_forward(c, t);

  Index run_words = ceil_div(c.run, PER_WORD<T>), all = c.groups * c.outputs;
  Panels layout{c.out_vectors, c.kernel_h * run_words};
  Scratch shared;
  Vec* weights = shared.take<Vec>(c.groups * layout.size());
  pack_weights<T>(c, t.weight, layout, weights);

  Index images = c.block_images(sizeof(T)), blocks = ceil_div(c.batch, images),
        span = c.item_groups(), sets = c.groups / span;
  Index slices = ceil_div(thread_count(), blocks * sets);  // A lone block is split by rows.
  const Index* starts = table(shared, images * c.positions(),
                              [&](Index row) { return c.patch_start(row) * sizeof(T); });
  const Index* steps = table(shared, layout.depth, [&](Index k) {
    return k / run_words * c.line * sizeof(T) + k % run_words * 4;
  });
  parallel(sets * blocks * slices, [&](Index item, Scratch& scratch) {
    Index set = item / slices / blocks, first = item / slices % blocks * images,
          count = std::min(images, c.batch - first);
    Share share(count * c.positions(), slices, item % slices);
    T* padded =
        scratch.zeros<T>(count * c.image + 1);  // The last word may reach one element further.
    Vec* sums = scratch.take<Vec>(STRIP * MOST_VECTORS);
    for (Index group = set * span; group < (set + 1) * span; group++) {
      copy_padded(c, t.x, group, first, count, padded);
      for (Index p = 0; p < layout.count(); p++) {
        Index vectors = layout.width_of(p), column = p * layout.width * LANES,
              left = c.outputs - column;
        Vec bias[MOST_VECTORS];
        for (Index v = 0; v < vectors; v++)
          bias[v] = load(t.bias + group * c.outputs + column + v * LANES, left - v * LANES);
        for (Index row = share.begin; row < share.end; row += STRIP) {
          Index end = std::min(row + STRIP, share.end);
          T* out = t.y + (first * c.positions() + row) * all + group * c.outputs + column;
          for (Index r = 0; r < end - row; r++) prefetch(out + r * all, vectors * LANES);
          multiply<T>({padded, starts, steps, layout.depth}, row, end,
                      weights + group * layout.size() + layout.start(p), vectors, {sums, vectors});
          write_strip(c.activation, sums, bias, end - row, vectors, out, all, left);
        }
      }
    }
  });
}

template void direct_forward(const Convolution&, Forward<float>);
template void direct_forward(const Convolution&, Forward<BF16>);
