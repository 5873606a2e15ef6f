#pragma once

#include "core/types.h"

// Rounding to formats of few bits. Results stay in the input's dtype, and no gradient is recorded.
namespace inphase::ops {

inline constexpr int64_t kFp8Block = 128;
inline constexpr int64_t kMxBlock = 32;

/// To E4M3, where `block` neighbours along `dim` share a scale: the least power of two that brings
/// them within its range. So bfloat16 holds the result exactly.
Tensor round_in_runs(const Tensor& x, int64_t dim, int64_t block);

/// The same with a scale for each 128x128 block of a matrix.
Tensor round_in_squares(const Tensor& matrix);

/// Whole numbers from -7 to 7, and a scale for each group of neighbours in a row.
struct Int4Matrix {
  /// `group` must divide the columns.
  Int4Matrix(const Tensor& matrix, int64_t group);

  Tensor values() const;

  Tensor levels;  // int8 [rows, columns]
  Tensor scales;  // [rows, groups], in the matrix's dtype
};

}  // namespace inphase::ops
