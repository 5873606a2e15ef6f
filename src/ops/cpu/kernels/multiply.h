#pragma once

#include "ops/cpu/kernels/simd.h"

namespace inphase::ops::cpu {
inline namespace INPHASE_ISA {

/// The GEMM, on the calling thread. An element adds its terms one by one in order of depth,
/// starting a new partial sum at fixed depths. So its bits depend neither on the other rows and
/// columns nor on terms of zero at the end.
void multiply(const Matmul& product);

inline Matrix transposed(Matrix matrix) {
  matrix.transposed = !matrix.transposed;
  return matrix;
}

/// The part from this row and column on.
inline Matrix corner(Matrix matrix, int64_t row, int64_t column) {
  matrix.first_row += matrix.transposed ? column : row;
  matrix.first_column += matrix.transposed ? row : column;
  return matrix;
}

inline View corner(View view, int64_t row, int64_t column) {
  return view.data == nullptr ? view : View{view.at(row) + column, view.row_stride};
}

}  // namespace INPHASE_ISA
}  // namespace inphase::ops::cpu
