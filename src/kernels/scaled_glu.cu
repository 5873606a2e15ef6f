#include "kernels/common.cuh"
#include "kernels/scaled_glu.h"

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

/// Eight gates and their ups.
struct Pairs {
  Floats<8> gate;
  Floats<8> up;
};

__device__ Pairs load_pairs(const ScaledGlu& op, const Bf16* row, int column) {
  if (!op.glu.interleaved) {
    return {load(row + column), load(row + op.width + column)};
  }
  const Packed<8> both[2] = {load_packed(row + 2 * column), load_packed(row + 2 * column + 8)};
  Pairs x;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    x.gate[i] = low_of(both[i / 4].pairs[i % 4]);
    x.up[i] = high_of(both[i / 4].pairs[i % 4]);
  }
  return x;
}

__device__ void store_pairs(const ScaledGlu& op, Bf16* row, int column, const Pairs& x) {
  if (!op.glu.interleaved) {
    store(row + column, x.gate);
    store(row + op.width + column, x.up);
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; i += 4) {
    store(row + 2 * (column + i),
          Floats<8>{x.gate[i], x.up[i], x.gate[i + 1], x.up[i + 1], x.gate[i + 2], x.up[i + 2],
                    x.gate[i + 3], x.up[i + 3]});
  }
}

__device__ float sigmoid_of_gate(const Glu& glu, float gate) {
  return sigmoid(gate * (glu.slope + glu.cubic * gate * gate));
}

__global__ void forward_kernel(ScaledGlu op, Output y) {
  const int64_t row = own_row();
  wait_for_earlier_kernels();
  if (row >= op.rows) {
    return;
  }
  const Glu& glu = op.glu;
  const float factor = op.factors != nullptr ? op.factors[row] : 1.0F;
#pragma unroll 2
  for (int column = lane_id() * 8; column < op.width; column += kWarp * 8) {
    Pairs x = load_pairs(op, op.gate_up.row(row), column);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float gate = at_most(x.gate[i], glu.limit);
      x.up[i] =
          gate * sigmoid_of_gate(glu, gate) * (within(x.up[i], glu.limit) + glu.up_offset) * factor;
    }
    store(y.row(row) + column, x.up);
  }
}

__global__ void backward_kernel(ScaledGlu op, Input d_y, Output d_gate_up, float* d_factors) {
  const int64_t row = own_row();
  wait_for_earlier_kernels();
  if (row >= op.rows) {
    return;
  }
  const Glu& glu = op.glu;
  const float factor = op.factors != nullptr ? op.factors[row] : 1.0F;
  float d_factor = 0;
#pragma unroll 2
  for (int column = lane_id() * 8; column < op.width; column += kWarp * 8) {
    const Pairs x = load_pairs(op, op.gate_up.row(row), column);
    const Floats<8> grad = load(d_y.row(row) + column);
    Pairs d_x;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float gate = at_most(x.gate[i], glu.limit);
      const float open = sigmoid_of_gate(glu, gate);
      const float up = within(x.up[i], glu.limit) + glu.up_offset;
      const float derivative =
          open * (1.0F + gate * (1.0F - open) * (glu.slope + 3 * glu.cubic * gate * gate));
      d_factor += grad[i] * (gate * open) * up;
      d_x.gate[i] = x.gate[i] > glu.limit ? 0 : grad[i] * factor * up * derivative;
      d_x.up[i] = fabsf(x.up[i]) > glu.limit ? 0 : grad[i] * factor * (gate * open);
    }
    store_pairs(op, d_gate_up.row(row), column, d_x);
  }
  d_factor = warp_reduce(d_factor);
  if (d_factors != nullptr && lane_id() == 0) {
    d_factors[row] = d_factor;
  }
}

Grid grid_of(const ScaledGlu& op) {
  return {dim3(blocks_for(op.rows, kWarps)), kWarps * kWarp};
}

}  // namespace

void scaled_glu_forward(const ScaledGlu& op, Output y, cudaStream_t stream) {
  launch(forward_kernel, grid_of(op), stream, op, y);
}

void scaled_glu_backward(const ScaledGlu& op, Input d_y, Output d_gate_up, float* d_factors,
                         cudaStream_t stream) {
  launch(backward_kernel, grid_of(op), stream, op, d_y, d_gate_up, d_factors);
}

}  // namespace inphase::kernels
