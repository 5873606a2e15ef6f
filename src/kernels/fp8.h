#pragma once

#include "kernels/types.h"

namespace inphase::kernels {

inline constexpr int kFp8Block = 128;

/// An E4M3 matrix whose rows are zero-padded to whole blocks. Null `values` means no matrix.
struct Fp8Rows {
  uint8_t* values;
  int64_t stride;
  int rows;  // a multiple of 4; those past the source's are zeros

  /// The scale of block b of row r, or of the r-th 128 rows, is at r * row_step + b * block_step.
  float* scales;
  int64_t row_step;
  int64_t block_step;
};

/// Quantises x, its transpose, or both in one pass. Each scale is the smallest power of two that
/// brings a 1x128 block, or with `square_blocks` a 128x128 one, within E4M3's range.
struct Fp8Rounding {
  Input x;
  int rows;
  int columns;  // a multiple of 8
  bool square_blocks;
  Fp8Rows plain;
  Fp8Rows transposed;

  /// Only for a decode step's `plain` runs. If set, the sigmoid of its first column weighs x first.
  Input gate;
};

void round_to_fp8(const Fp8Rounding& op, cudaStream_t stream);

/// Rounds 1x128 blocks in the same way, but leaves the values in bfloat16, which holds them
/// exactly.
struct Fp8Emulation {
  Input x;
  int rows;
  int columns;  // a multiple of 128

  /// If set, x lies between the skinny GEMMs of experts, for `rows` tokens. Each copy's row is
  /// weighed first, and no other row is written.
  const int64_t* choices;  // [rows, per_token]
  const float* weights;    // the same
  int per_token;
};

/// `out` may be x.
void emulate_fp8(const Fp8Emulation& op, Output out, cudaStream_t stream);

}  // namespace inphase::kernels
