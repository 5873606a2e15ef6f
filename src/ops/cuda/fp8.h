#pragma once

#include "ops/quantised.h"

namespace inphase::ops::cuda {

/// What shares a scale: 128 values of a row, or 128x128.
enum class Fp8Blocks { kRuns, kSquares };

/// In runs, as the left factor of a GEMM.
Rounded round_runs_to_fp8(const Tensor& x);

/// out = left * right' + addend. `blocks` are those of the right factor; the left one has runs.
void multiply_fp8(const Tensor& out, const Rounded& left, const Rounded& right, Fp8Blocks blocks,
                  const Tensor& addend);

}  // namespace inphase::ops::cuda
