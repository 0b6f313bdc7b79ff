// The direct convolution's forward pass.
#include "direct.h"

namespace {

// The padding of `to` is already zero, and stays so.
template <class From, class To>
void copy_padded(const Direct& c, const From* x, Index group, Index first, Index images, To* to) {
  const Index image = c.image, map_image = c.map_image(), ahead = c.lookahead(c.groups * c.inputs);
  c.for_each_vector(group, images, 1, [=](Index n, Index padded, Index plain, Index count) {
    const From* from = x + (first + n) * map_image + plain;
    prefetch(from + ahead);
    store(to + n * image + padded, load(from, count), count);
  });
}

// The whole batch, padded, as [group][image].
template <class T>
const float* padded_groups(const Direct& c, const T* x, Scratch& scratch) {
  float* padded = scratch.zeros<float>(c.groups * c.batch * c.image);
  for (Index group = 0; group < c.groups; group++)
    copy_padded(c, x, group, 0, c.batch, padded + group * c.batch * c.image);
  return padded;
}

// With few rows, repacking the weights would cost more than using them. So the operands swap: the
// weights are read in place, and the rows lie along the lanes.
template <class T>
void few_rows(const Direct& c, Forward<T> t) {
  Index rows = c.batch * c.positions(), vectors = ceil_div(rows, LANES);
  Panels layout{vectors, c.patch};
  Scratch shared;
  Vec* patches = shared.take<Vec>(c.groups * layout.size());
  const Index* starts = table(shared, rows, [&](Index row) { return c.patch_start(row); });
  const float* padded = padded_groups(c, t.x, shared);
  parallel(c.groups * c.kernel_h * layout.count(), [&](Index item, Scratch& scratch) {
    Index group = item / layout.count() / c.kernel_h, ky = item / layout.count() % c.kernel_h;
    const float* from = padded + group * c.batch * c.image + ky * c.line;
    float* gathered = scratch.take<float>(LANES * c.run);
    Vec* lanes = scratch.take<Vec>(c.run);
    Index panel = item % layout.count(), stride = layout.width_of(panel);
    for (Index v = panel * layout.width; v < panel * layout.width + stride; v++) {
      Index count = std::min(LANES, rows - v * LANES);
      Vec* to = patches + group * layout.size() + layout.first(v);
      for (Index r = 0; r < count; r++)
        std::copy_n(from + starts[v * LANES + r], c.run, gathered + r * c.run);
      rows_to_lanes(gathered, c.run, count, c.run, lanes);
      for (Index i = 0; i < c.inputs; i++)
        for (Index kx = 0; kx < c.kernel_w; kx++)
          to[(i * c.taps() + ky * c.kernel_w + kx) * stride] = lanes[kx * c.inputs + i];
    }
  });

  constexpr Index OUTPUTS = 32,
                  DEPTH = 2048;  // A slice of the patches stays in cache for all outputs.
  const Index *steps = multiples(shared, DEPTH, 4),
              *weight_rows = multiples(shared, OUTPUTS, c.patch * 4);
  Index chunks = ceil_div(c.outputs, OUTPUTS), all = c.groups * c.outputs;
  parallel(c.groups * chunks, [&](Index item, Scratch& scratch) {
    Index group = item / chunks, count = std::min(OUTPUTS, c.outputs - item % chunks * OUTPUTS);
    Index first = group * c.outputs + item % chunks * OUTPUTS;
    Vec *sums = scratch.take<Vec>(OUTPUTS * vectors), *column = scratch.take<Vec>(OUTPUTS);
    for (Index k = 0; k < c.patch; k += DEPTH) {
      Left weights{t.weight + first * c.patch + k, weight_rows, steps,
                   std::min(DEPTH, c.patch - k)};
      for (Index p = 0; p < layout.count(); p++) {
        const Vec* panel =
            patches + group * layout.size() + layout.start(p) + k * layout.width_of(p);
        multiply<float>(weights, 0, count, panel, layout.width_of(p),
                        {sums + p * layout.width, vectors, k > 0});
      }
    }
    for (Index v = 0; v < vectors; v++) {
      for (Index n = 0; n < count; n++)
        column[n] = activate(c.activation, sums[n * vectors + v] + t.bias[first + n]);
      lanes_to_rows(column, count, t.y + v * LANES * all + first, all, rows - v * LANES);
    }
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
  if (c.batch * c.positions() <= 48 && c.patch * c.outputs >= 1 << 16) return few_rows(c, t);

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
    Share rows(count * c.positions(), slices, item % slices);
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
        for (Index row = rows.begin; row < rows.end; row += STRIP) {
          Index end = std::min(row + STRIP, rows.end);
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
