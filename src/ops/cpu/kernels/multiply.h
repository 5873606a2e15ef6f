#pragma once

#include "ops/cpu/kernels/simd.h"

namespace inphase::ops::cpu {
inline namespace INPHASE_ISA {

/// A single-threaded GEMM. Each element accumulates in order along K, with a new partial sum at
/// fixed offsets. So its bits depend neither on other rows and columns nor on trailing zero terms.
void multiply(const Matmul& product);

inline Matrix transposed(Matrix matrix) {
  matrix.transposed = !matrix.transposed;
  return matrix;
}

/// The submatrix that starts at this row and column.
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
