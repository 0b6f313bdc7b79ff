#include "matrix_unit.h"

#if defined(__AMX_BF16__)

namespace {

constexpr Index SIDE = 16;        // A tile's rows, and the words in each.
constexpr Index MOST_BLOCKS = 8;  // Tiles of the left operand along the sum, gathered at a time.

// GCC does not know that the tile instructions read memory.
INLINE void fence() { asm volatile("" ::: "memory"); }

struct Block {
  const void* data;
  Index stride;  // In bytes.
};

// Spreads the fetching of both upcoming operands over the steps of a product.
struct Fetcher {
  const char* from[2];
  Index bytes[2];  // For each step.
  INLINE void step() {
    UNROLL for (int n = 0; n < 2; n++) prefetch(from[n], bytes[n]), from[n] += bytes[n];
  }
};

INLINE bool evenly_spaced(const Index* offsets, Index count, Index gap) {
  const __m512i even =
      _mm512_mullo_epi64(_mm512_set_epi64(7, 6, 5, 4, 3, 2, 1, 0), _mm512_set1_epi64(gap)) +
      offsets[0];
  const __mmask16 used = first(count);
  return !_mm512_mask_cmpneq_epi64_mask(used, _mm512_maskz_loadu_epi64(used, offsets), even) &&
         !_mm512_mask_cmpneq_epi64_mask(used >> 8, _mm512_maskz_loadu_epi64(used >> 8, offsets + 8),
                                        even + 8 * gap);
}

// to[i][j] = the word at base + lines[i] + words[j]. The rest of the tile becomes zero.
INLINE void gather(const char* base, const Index* lines, Index line_count, const Index* words,
                   Index word_count, Vec (&to)[SIDE]) {
  UNROLL for (Index i = 0; i < SIDE; i++) to[i] = Vec{};
  for (Index begin = 0, end; begin < word_count; begin = end) {
    end = begin + 1;
    if (evenly_spaced(words + begin, word_count - begin, 4)) end = word_count;
    while (end < word_count && words[end] == words[end - 1] + 4) end++;
    const __mmask16 run = first(end) & ~first(begin);
    const char* from = base + words[begin] - 4 * begin;
    UNROLL for (Index i = 0; i < SIDE; i++) if (i < line_count) to[i] =
        _mm512_mask_loadu_ps(to[i], run, from + lines[i]);
  }
}

// Up to SIDE rows and words of the left operand, in place or in `spare`.
INLINE Block left_block(const Left& left, Index row, Index rows, Index k, Vec* spare) {
  const Index *starts = left.rows + row, *steps = left.steps + k,
              words = std::min(SIDE, left.depth - k);
  const char* base = (const char*)left.base;
  if (rows == SIDE && words == SIDE && evenly_spaced(steps, SIDE, 4) &&
      evenly_spaced(starts, SIDE, starts[1] - starts[0]))
    return {base + starts[0] + steps[0], starts[1] - starts[0]};
  Vec block[SIDE];
  if (left.rows_are_runs) {
    gather(base, steps, words, starts, rows, block);
    transpose_block(block);
  } else {
    gather(base, starts, rows, steps, words, block);
  }
  UNROLL for (Index i = 0; i < SIDE; i++) spare[i] = block[i];
  return {spare, sizeof(Vec)};
}

// Tiles 0 to 3 are the sums, 4 and 5 the left operand, and 6 and 7 the right.
template <bool Tall, bool Wide>
void multiply_blocks(const Block (*left)[2], const Vec* const* right, Index blocks, Index vectors,
                     Index v, Result result, Fetcher& fetcher) {
  const Index stride = result.stride * sizeof(Vec), right_stride = vectors * sizeof(Vec);
  Vec *upper = result.data + v, *lower = upper + SIDE * result.stride;
  fence();
  if (result.add) {
    _tile_loadd(0, upper, stride);
    if (Wide) _tile_loadd(1, upper + 1, stride);
    if (Tall) _tile_loadd(2, lower, stride);
    if (Tall && Wide) _tile_loadd(3, lower + 1, stride);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  for (Index b = 0; b < blocks; b++) {
    _tile_loadd(4, left[b][0].data, left[b][0].stride);
    _tile_loadd(6, right[b] + v, right_stride);
    _tile_dpbf16ps(0, 4, 6);
    if (Wide) _tile_loadd(7, right[b] + v + 1, right_stride);
    if (Wide) _tile_dpbf16ps(1, 4, 7);
    if (Tall) _tile_loadd(5, left[b][1].data, left[b][1].stride);
    if (Tall) _tile_dpbf16ps(2, 5, 6);
    if (Tall && Wide) _tile_dpbf16ps(3, 5, 7);
    fetcher.step();
  }
  _tile_stored(0, upper, stride);
  if (Wide) _tile_stored(1, upper + 1, stride);
  if (Tall) _tile_stored(2, lower, stride);
  if (Tall && Wide) _tile_stored(3, lower + 1, stride);
  fence();
}

// Up to two tiles of rows. The result must have room for whole tiles.
template <bool Tall>
void multiply_strip(const Left& left, Index row, Index rows, const Vec* panel,
                    const Vec* last_words, Index vectors, Result result, Fetcher& fetcher) {
  Vec spare[MOST_BLOCKS][2][SIDE];
  Block blocks[MOST_BLOCKS][2];
  const Vec* right[MOST_BLOCKS];
  for (Index k = 0; k < left.depth; result.add = true) {
    Index count = 0;
    for (; count < MOST_BLOCKS && k < left.depth; count++, k += SIDE) {
      for (Index half = 0; half <= Tall; half++)
        blocks[count][half] = left_block(left, row + half * SIDE,
                                         std::min(SIDE, rows - half * SIDE), k, spare[count][half]);
      right[count] = k + SIDE <= left.depth ? panel + k * vectors : last_words;
    }
    for (Index v = 0; v < vectors; v += 2)
      (v + 1 < vectors
           ? multiply_blocks<Tall, true>
           : multiply_blocks<Tall, false>)(blocks, right, count, vectors, v, result, fetcher);
  }
}

}  // namespace

MatrixUnit::MatrixUnit() {
  static constexpr struct {
    uint8_t palette = 1, unused[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } shapes;
  _tile_loadconfig(&shapes);
}

MatrixUnit::~MatrixUnit() { _tile_release(); }

void multiply_on_matrix_unit(const Left& left, Index begin, Index end, const Vec* panel,
                             Index vectors, Result result, Upcoming ahead) {
  // What follows the panel may be NaN, which zeros on the left would not cancel.
  Vec last_words[SIDE * MOST_VECTORS], last_rows[2 * SIDE * MOST_VECTORS];
  if (Index rest = left.depth % SIDE * vectors)
    for (Index i = 0; i < SIDE * vectors; i++)
      *opaque(last_words + i) = i < rest ? panel[left.depth * vectors - rest + i] : Vec{};
  const Index steps =
      ceil_div(end - begin, 2 * SIDE) * ceil_div(left.depth, SIDE) * ceil_div(vectors, 2);
  Fetcher fetcher{{(const char*)ahead.left, (const char*)ahead.panel},
                  {ahead.left ? ceil_div((end - begin) * left.depth * 4, steps) : 0,
                   ahead.panel ? ceil_div(left.depth * vectors * sizeof(Vec), steps) : 0}};
  for (Index row = begin; row < end; row += 2 * SIDE) {
    const Index rows = std::min(2 * SIDE, end - row);
    Vec* to = result.data + (row - begin) * result.stride;
    (rows > SIDE ? multiply_strip<true>
                 : multiply_strip<false>)(left, row, rows, panel, last_words, vectors,
                                          rows % SIDE ? Result{last_rows, vectors}
                                                      : Result{to, result.stride, result.add},
                                          fetcher);
    for (Index r = 0; rows % SIDE && r < rows; r++, to += result.stride)
      for (Index v = 0; v < vectors; v++)
        to[v] = last_rows[r * vectors + v] + (result.add ? to[v] : Vec{});
  }
}

#else

MatrixUnit::MatrixUnit() {}
MatrixUnit::~MatrixUnit() {}

#endif
