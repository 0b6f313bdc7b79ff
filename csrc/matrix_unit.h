// The bfloat16 product on Intel's matrix unit, AMX.
//
// A tile register holds 16 × 16 words. A panel already has the layout of a right operand, and the
// result that of the sums. The left operand is read in place where its rows are evenly spaced runs,
// and is otherwise gathered first.
#pragma once

#include "operands.h"

#if defined(__AMX_BF16__)
constexpr bool HAS_MATRIX_UNIT = true;
#else
constexpr bool HAS_MATRIX_UNIT = false;
#endif

// A thread holds one of these while it multiplies. Torch sets the tiles' shapes for its own work.
struct MatrixUnit {
  MatrixUnit();
  ~MatrixUnit();
};

// As `multiply` in product.h.
void multiply_on_matrix_unit(const Left& left, Index begin, Index end, const Vec* panel,
                             Index vectors, Result result, Upcoming ahead);
