#pragma once

#include "kernels/glu.h"
#include "kernels/swiglu.h"

namespace inphase::kernels {

/// Any gated linear unit, times a factor for each row.
struct ScaledGlu : SwiGlu {
  const float* factors;  // null for ones
  Glu glu;
};

void scaled_glu_forward(const ScaledGlu& op, Output y, cudaStream_t stream);

/// `d_factors` is null if the factors are.
void scaled_glu_backward(const ScaledGlu& op, Input d_y, Output d_gate_up, float* d_factors,
                         cudaStream_t stream);

}  // namespace inphase::kernels
