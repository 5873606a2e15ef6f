#pragma once

#include "kernels/types.h"

// An RMSNorm with no kernel of its own. The norm multiplies each column by a weight and each row by
// a factor, and a row's factor can as well be applied after the next GEMM. So the kernel that
// writes x also writes x * weight, and sums of squares of the columns that each warp has. The GEMM
// multiplies the former, and scales its results by the factor that follows from the latter.
namespace inphase::kernels {

/// Off while `weight` is null.
struct NormStart {
  const float* weight;
  float weight_offset;
  Output weighted;
  Rows<float> squares;  // [parts, rows padded as by skinny_padded_rows]
};

/// Off while `squares` is null.
struct NormFinish {
  const float* squares;
  int parts;
  float inverse_width;
  float eps;
};

}  // namespace inphase::kernels
