#pragma once

#include "kernels/types.h"

namespace inphase::kernels {

inline constexpr int kThinRows = 8;

/// out = x * weight' + residual for at most kThinRows rows, which is bound by reading the weight.
/// It is for GPUs that cannot run the skinny GEMM. Under PDL the weight is read before earlier
/// kernels finish, so they must not write it unless an ordinary launch comes between.
struct ThinGemm {
  Input x;
  Input weight;    // [outputs, inputs]
  Input residual;  // may be null
  int rows;
  int inputs;   // a multiple of 32
  int outputs;  // a multiple of 8
};

void thin_gemm(const ThinGemm& op, Output out, cudaStream_t stream);

}  // namespace inphase::kernels
