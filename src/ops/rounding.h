#pragma once

#include "core/types.h"

// Fake quantisation. Results stay in the input's dtype, and no gradient is recorded.
namespace inphase::ops {

inline constexpr int64_t kFp8Block = 128;
inline constexpr int64_t kMxBlock = 32;

/// Rounds to E4M3 with one scale for each `block` values along `dim`. The scale is the smallest
/// power of two that brings them in range, so bfloat16 holds the result exactly.
Tensor round_in_runs(const Tensor& x, int64_t dim, int64_t block);

/// Rounds to E4M3 with one scale for each 128x128 block of a matrix.
Tensor round_in_squares(const Tensor& matrix);

/// The same, with the codes and the scales apart.
struct Fp8Matrix {
  explicit Fp8Matrix(const Tensor& matrix);

  Tensor codes;   // E4M3, padded to whole blocks
  Tensor scales;  // float32
};

/// Rounding makes several float32 copies, too large for all of a layer's experts. So a weight is
/// rounded this many rows at a time, which are whole blocks.
inline int64_t rows_to_round_at_once(int64_t columns) {
  return round_up(ceil_div(int64_t{1} << 26, columns), kFp8Block);
}

/// Symmetric INT4: levels from -7 to 7, with one scale for each group of columns in a row.
struct Int4Matrix {
  /// `group` must divide the columns.
  Int4Matrix(const Tensor& matrix, int64_t group);

  Tensor values() const;

  Tensor levels;  // int8 [rows, columns]
  Tensor scales;  // [rows, groups], in the matrix's dtype
};

}  // namespace inphase::ops
