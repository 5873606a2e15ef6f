#include "kernels/delta_gates.h"
#include "kernels/delta_layer.cuh"

namespace inphase::kernels {
namespace {

constexpr int kThreads = 256;

__global__ void delta_gates_forward_kernel(DeltaGates op, float* g, float* beta) {
  wait_for_earlier_kernels();
  const int64_t index = thread_id();
  const int64_t row = index / op.heads;
  const int head = index % op.heads;
  if (row >= op.rows) {
    return;
  }
  const float b = op.b_and_a.row(row)[head];
  const float a = op.b_and_a.row(row)[op.heads + head];
  beta[index] = sigmoid(b);
  g[index] = log_decay_step(a, op.a_log[head], op.dt_bias[head]);
}

/// A thread takes one head of every `parts`-th row.
__global__ void delta_gates_backward_kernel(DeltaGates op, const float* d_g, const float* d_beta,
                                            Output d_b_and_a, float* d_weights, int parts) {
  wait_for_earlier_kernels();
  const int64_t part = thread_id() / op.heads;
  const int head = thread_id() % op.heads;
  if (part >= parts) {
    return;
  }
  float d_a_log = 0;
  float d_dt_bias = 0;
  for (int64_t row = part; row < op.rows; row += parts) {
    const int64_t index = row * op.heads + head;
    const float b = op.b_and_a.row(row)[head];
    const float time_step = float{op.b_and_a.row(row)[op.heads + head]} + op.dt_bias[head];
    const float d_softplus = -expf(op.a_log[head]) * d_g[index];
    const float d_a = d_softplus * sigmoid(time_step);

    Bf16* grads = d_b_and_a.row(row);
    grads[head] = d_beta[index] * sigmoid(b) * sigmoid(-b);
    grads[op.heads + head] = d_a;
    for (int column = 2 * op.heads + head; column < op.columns; column += op.heads) {
      grads[column] = 0.0F;
    }
    d_a_log += d_softplus * softplus(time_step);
    d_dt_bias += d_a;
  }
  d_weights[2 * part * op.heads + head] = d_a_log;
  d_weights[(2 * part + 1) * op.heads + head] = d_dt_bias;
}

Grid grid_for(const DeltaGates& op, int64_t rows) {
  return {dim3(blocks_for(rows * op.heads, kThreads)), kThreads};
}

}  // namespace

void delta_gates_forward(const DeltaGates& op, float* g, float* beta, cudaStream_t stream) {
  launch_early(delta_gates_forward_kernel, grid_for(op, op.rows), stream, op, g, beta);
}

void delta_gates_backward(const DeltaGates& op, const float* d_g, const float* d_beta,
                          Output d_b_and_a, float* d_weights, int parts, cudaStream_t stream) {
  launch_early(delta_gates_backward_kernel, grid_for(op, parts), stream, op, d_g, d_beta, d_b_and_a,
               d_weights, parts);
}

}  // namespace inphase::kernels
