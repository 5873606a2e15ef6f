#include "kernels/common.cuh"
#include "kernels/swiglu.h"

namespace inphase::kernels {
namespace {

constexpr int kThreads = 256;

struct Place {
  int64_t row;
  int column;
};

__device__ Place locate(const SwiGlu& op) {
  const int64_t piece = int64_t{block_from_the_end()} * kThreads + threadIdx.x;
  const int64_t row = piece / (op.width / 8);
  return {row, static_cast<int>(piece - row * (op.width / 8)) * 8};
}

__global__ void swiglu_forward_kernel(SwiGlu op, Output y) {
  const auto [row, column] = locate(op);
  wait_for_earlier_kernels();
  if (row >= op.rows) {
    return;
  }
  const Floats<8> gate = load(op.gate_up.row(row) + column);
  Floats<8> up = load(op.gate_up.row(row) + op.width + column);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    up[i] *= silu(gate[i]);
  }
  store(y.row(row) + column, up);
}

__global__ void swiglu_backward_kernel(SwiGlu op, Input d_y, Output d_gate_up) {
  wait_for_earlier_kernels();
  const auto [row, column] = locate(op);
  if (row >= op.rows) {
    return;
  }
  const Floats<8> gate = load(op.gate_up.row(row) + column);
  const Floats<8> up = load(op.gate_up.row(row) + op.width + column);
  const Floats<8> grad = load(d_y.row(row) + column);
  Floats<8> d_gate;
  Floats<8> d_up;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    d_gate[i] = grad[i] * up[i] * silu_derivative(gate[i]);
    d_up[i] = grad[i] * silu(gate[i]);
  }
  store(d_gate_up.row(row) + column, d_gate);
  store(d_gate_up.row(row) + op.width + column, d_up);
}

dim3 blocks(const SwiGlu& op) {
  return dim3(blocks_for(op.rows * op.width / 8, kThreads));
}

}  // namespace

void swiglu_forward(const SwiGlu& op, Output y, cudaStream_t stream) {
  launch(swiglu_forward_kernel, {blocks(op), kThreads}, stream, op, y);
}

void swiglu_backward(const SwiGlu& op, Input d_y, Output d_gate_up, cudaStream_t stream) {
  launch(swiglu_backward_kernel, {blocks(op), kThreads}, stream, op, d_y, d_gate_up);
}

}  // namespace inphase::kernels
