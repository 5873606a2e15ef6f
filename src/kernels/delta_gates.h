#pragma once

#include "kernels/types.h"

namespace inphase::kernels {

/// beta = sigmoid(b) and g = -exp(a_log) * softplus(a + dt_bias), each float32 [rows, heads].
struct DeltaGates {
  Input b_and_a;  // b's columns, a's, then padding up to `columns`
  const float* a_log;
  const float* dt_bias;
  int64_t rows;
  int heads;
  int columns;
};

void delta_gates_forward(const DeltaGates& op, float* g, float* beta, cudaStream_t stream);

/// `d_weights` is [parts, 2, heads]: partial sums of the gradients of a_log and dt_bias. The
/// padding's gradient is written as zero.
void delta_gates_backward(const DeltaGates& op, const float* d_g, const float* d_beta,
                          Output d_b_and_a, float* d_weights, int parts, cudaStream_t stream);

}  // namespace inphase::kernels
