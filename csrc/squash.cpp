// Squash of many short capsules, one in each lane. The reference is ops/squashing/reference.py.
#include "lanewise.h"
#include "runtime.h"

namespace {

// Calls work(offset, rows, columns, first, second) for blocks of whole capsules, with room for two
// of them in lanes. Short capsules go several to a row, so that transposing moves full vectors.
template <class Work>
void for_each_block(Index capsules, Index size, Work work) {
  constexpr Index ITEM = 4096;
  const Index in_row = std::max<Index>(1, 32 / size);
  parallel(ceil_div(capsules, ITEM), [&](Index item, Scratch& scratch) {
    Vec *first = scratch.take<Vec>(in_row * size), *second = scratch.take<Vec>(in_row * size);
    for (Index at = item * ITEM, end = std::min(capsules, at + ITEM); at < end;) {
      Index width = end - at >= in_row ? in_row : 1, rows = std::min(LANES, (end - at) / width);
      work(at * size, rows, width * size, first, second);
      at += rows * width;
    }
  });
}

}  // namespace

// v is float32, whatever s is.
EXPORT int squash_forward(const void* s, float* v, Index capsules, Index size, Index is_bf16) {
  return guarded(is_bf16, [&](auto type) {
    for_each_block(capsules, size, [=](Index at, Index rows, Index columns, Vec* lanes, Vec*) {
      rows_to_lanes((const decltype(type)*)s + at, columns, rows, columns, lanes);
      for (Index n = 0; n < columns; n += size) squash(lanes + n, lanes + n, size);
      lanes_to_rows(lanes, columns, v + at, columns, rows);
    });
  });
}

EXPORT int squash_gradient(const void* s, const float* grad_v, void* grad_s, Index capsules,
                           Index size, Index is_bf16) {
  return guarded(is_bf16, [&](auto type) {
    using T = decltype(type);
    for_each_block(capsules, size, [=](Index at, Index rows, Index columns, Vec* lanes, Vec* grad) {
      rows_to_lanes((const T*)s + at, columns, rows, columns, lanes);
      rows_to_lanes(grad_v + at, columns, rows, columns, grad);
      for (Index n = 0; n < columns; n += size)
        squash_backward(lanes + n, grad + n, grad + n, size);
      lanes_to_rows(grad, columns, (T*)grad_s + at, columns, rows);
    });
  });
}
