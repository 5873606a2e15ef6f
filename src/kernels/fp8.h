#pragma once

#include "kernels/types.h"

namespace inphase::kernels {

inline constexpr int kFp8Block = 128;

/// A matrix in E4M3, whose rows zeros pad to whole blocks. Null values stand for none.
struct Fp8Rows {
  uint8_t* values;
  int64_t stride;
  int rows;  // a multiple of 4; those past the source's are zeros

  /// The scale of block b of row r, or of the r-th 128 rows, is at r * row_step + b * block_step.
  float* scales;
  int64_t row_step;
  int64_t block_step;
};

/// Rounds x, its transpose, or both in one pass. A scale is the least power of two that brings 128
/// neighbours in a row, or with `square_blocks` 128x128, within E4M3's range.
struct Fp8Rounding {
  Input x;
  int rows;
  int columns;  // a multiple of 8
  bool square_blocks;
  Fp8Rows plain;
  Fp8Rows transposed;
};

void round_to_fp8(const Fp8Rounding& op, cudaStream_t stream);

}  // namespace inphase::kernels
