#pragma once

#include "kernels/swiglu.h"

namespace inphase::kernels {

/// SwiGLU with the gate clamped to at most `limit` and `up` to [-limit, limit], times a factor for
/// each row.
struct ScaledSwiGlu : SwiGlu {
  const float* factors;  // null for ones
  float limit;
};

void scaled_swiglu_forward(const ScaledSwiGlu& op, Output y, cudaStream_t stream);

/// `d_factors` is null if the factors are.
void scaled_swiglu_backward(const ScaledSwiGlu& op, Input d_y, Output d_gate_up, float* d_factors,
                            cudaStream_t stream);

}  // namespace inphase::kernels
