#include "kernels/common.cuh"
#include "kernels/scaled_swiglu.h"

// A warp takes a row.
namespace inphase::kernels {
namespace {

constexpr int kWarps = 4;

__device__ int64_t own_row() {
  return int64_t{block_from_the_end()} * kWarps + warp_id();
}

/// Unlike fminf, this lets a NaN through.
__device__ float at_most(float x, float limit) {
  return x > limit ? limit : x;
}
__device__ float within(float x, float limit) {
  return -at_most(-at_most(x, limit), limit);
}

__global__ void forward_kernel(ScaledSwiGlu op, Output y) {
  const int64_t row = own_row();
  wait_for_earlier_kernels();
  if (row >= op.rows) {
    return;
  }
  const float factor = op.factors != nullptr ? op.factors[row] : 1.0F;
#pragma unroll 2
  for (int column = lane_id() * 8; column < op.width; column += kWarp * 8) {
    const Floats<8> gate = load(op.gate_up.row(row) + column);
    Floats<8> up = load(op.gate_up.row(row) + op.width + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      up[i] = silu(at_most(gate[i], op.limit)) * within(up[i], op.limit) * factor;
    }
    store(y.row(row) + column, up);
  }
}

__global__ void backward_kernel(ScaledSwiGlu op, Input d_y, Output d_gate_up, float* d_factors) {
  const int64_t row = own_row();
  wait_for_earlier_kernels();
  if (row >= op.rows) {
    return;
  }
  const float factor = op.factors != nullptr ? op.factors[row] : 1.0F;
  float d_factor = 0;
#pragma unroll 2
  for (int column = lane_id() * 8; column < op.width; column += kWarp * 8) {
    const Floats<8> gate = load(op.gate_up.row(row) + column);
    const Floats<8> up = load(op.gate_up.row(row) + op.width + column);
    const Floats<8> grad = load(d_y.row(row) + column);
    Floats<8> d_gate;
    Floats<8> d_up;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float opening = silu(at_most(gate[i], op.limit));
      const float bounded = within(up[i], op.limit);
      d_factor += grad[i] * opening * bounded;
      d_gate[i] = gate[i] > op.limit ? 0 : grad[i] * factor * bounded * silu_derivative(gate[i]);
      d_up[i] = fabsf(up[i]) > op.limit ? 0 : grad[i] * factor * opening;
    }
    store(d_gate_up.row(row) + column, d_gate);
    store(d_gate_up.row(row) + op.width + column, d_up);
  }
  d_factor = warp_reduce(d_factor);
  if (d_factors != nullptr && lane_id() == 0) {
    d_factors[row] = d_factor;
  }
}

Grid grid_of(const ScaledSwiGlu& op) {
  return {dim3(blocks_for(op.rows, kWarps)), kWarps * kWarp};
}

}  // namespace

void scaled_swiglu_forward(const ScaledSwiGlu& op, Output y, cudaStream_t stream) {
  launch(forward_kernel, grid_of(op), stream, op, y);
}

void scaled_swiglu_backward(const ScaledSwiGlu& op, Input d_y, Output d_gate_up, float* d_factors,
                            cudaStream_t stream) {
  launch(backward_kernel, grid_of(op), stream, op, d_y, d_gate_up, d_factors);
}

}  // namespace inphase::kernels
