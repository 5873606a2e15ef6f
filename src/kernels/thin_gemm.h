#pragma once

#include "kernels/types.h"

namespace inphase::kernels {

inline constexpr int kThinRows = 8;

/// out = x * weight' + residual for at most kThinRows rows, where only the weight's bytes matter.
/// It is for cards that lack the skinny GEMM's instructions. The weight is read before earlier
/// kernels have finished, so it must not be their result unless an ordinary launch lies between.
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
