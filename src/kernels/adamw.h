#pragma once

#include "kernels/adamw_step.h"
#include "kernels/types.h"

namespace inphase::kernels {

/// ops/adamw.h describes the formats. Every array starts on a 16-byte boundary.
struct AdamWTensors {
  void* weights;  // float32 if `low_bits` is null, otherwise bfloat16
  int16_t* low_bits;
  void* mean;
  void* square;
  bool bf16_moments;
  const float* grad;
  int64_t count;
};

void adamw_update(const AdamWTensors& tensors, const AdamWStep& step, cudaStream_t stream);

}  // namespace inphase::kernels
