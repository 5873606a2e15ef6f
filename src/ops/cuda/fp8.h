#pragma once

#include "ops/quantised.h"

namespace inphase::ops::cuda {

/// The block that shares one FP8 scale: 1x128 (k1x128) or 128x128 (k128x128).
enum class Fp8Blocks { k1x128, k128x128 };

/// Quantises x with 1x128 scales, as the left operand of a GEMM. A decode step's rows may have a
/// gate, the sigmoid of whose first column weighs them first.
Rounded round_runs_to_fp8(const Tensor& x, const Tensor& gate = {});

/// The right operand of the GEMM that gives the input's gradient.
Rounded transposed_in_fp8(const QuantisedWeight& weight);

/// out = left * right' + addend. `blocks` describes the right operand; the left has 1x128 scales.
void multiply_fp8(const Tensor& out, const Rounded& left, const Rounded& right, Fp8Blocks blocks,
                  const Tensor& addend);

}  // namespace inphase::ops::cuda
