#include "kernels/delta_layer.cuh"
#include "kernels/norm.h"

namespace inphase::kernels {
namespace {

// RMSNorm: a block takes one group of a row, and each thread 8 of its columns.

__device__ int own_column(const RmsNorm& op) {
  return blockIdx.y * op.width + threadIdx.x * 8;
}
__device__ bool is_active(const RmsNorm& op) {
  return static_cast<int>(threadIdx.x) * 8 < op.width;
}

__device__ Floats<8> load_gain(const RmsNorm& op, int column) {
  Floats<8> gain = is_active(op) ? load(op.weight + column) : Floats<8>{};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    gain[i] += op.weight_offset;
  }
  return gain;
}

__global__ void rms_norm_forward_kernel(RmsNorm op, Output y) {
  const int row = block_from_the_end();
  const int column = own_column(op);
  const bool active = is_active(op);
  const Floats<8> gain = load_gain(op, column);
  wait_for_earlier_kernels();
  Floats<8> x = active ? load(op.x.row(row) + column) : Floats<8>{};
  const float scale = rsqrtf(block_reduce(dot(x, x)) / op.width + op.eps);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    x[i] = x[i] * scale * gain[i];
  }
  if (active) {
    store(y.row(row) + column, x);
  }
}

__global__ void __launch_bounds__(1024)
    rms_norm_backward_kernel(RmsNorm op, Input d_y, Input d_residual, Output d_x, float* d_weight) {
  wait_for_earlier_kernels();
  const int column = own_column(op);
  const bool active = is_active(op);
  const Floats<8> gain = load_gain(op, column);
  Floats<8> d_gain = {};
  for (int64_t index = blockIdx.x; index < op.rows; index += gridDim.x) {
    const int64_t row = from_the_end(index, op.rows);
    const auto fetch = [&](Input rows) {
      return active && rows.data != nullptr ? load_packed(rows.row(row) + column) : Packed<8>{};
    };
    const Packed<8> carried = fetch(d_residual);
    const Floats<8> x = fetch(op.x).unpack();
    const Floats<8> grad = fetch(d_y).unpack();
    Floats<2> sums = {dot(x, x), 0};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sums[1] += grad[i] * gain[i] * x[i];
    }
    sums = block_reduce(sums);
    const float scale = rsqrtf(sums[0] / op.width + op.eps);
    const float along_x = sums[1] * scale * scale / op.width;
    Floats<8> result = carried.unpack();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      result[i] += scale * (grad[i] * gain[i] - x[i] * along_x);
      d_gain[i] += grad[i] * x[i] * scale;
    }
    if (active) {
      store(d_x.row(row) + column, result);
    }
  }
  if (active) {
    store(d_weight + int64_t{blockIdx.x} * op.groups * op.width + column, d_gain);
  }
}

unsigned row_threads(int width) {
  return blocks_for(width, 8 * kWarp) * kWarp;
}

// The gated norm: 16 lanes take one head of one row.

constexpr int kThreads = 256;
constexpr int kHeadsPerBlock = kThreads / kHeadLanes;

struct Place {
  int64_t row;
  int column;
  bool active;  // the lanes past the end still take part in the shuffles
};

__device__ Place locate(const GatedNorm& op, uint32_t block) {
  const uint32_t head = block * kHeadsPerBlock + threadIdx.x / kHeadLanes;
  const uint32_t row = head / op.heads;
  const int column = (head % op.heads) * kHeadWidth + threadIdx.x % kHeadLanes * 8;
  return {row < op.rows ? row : 0, column, row < op.rows};
}

__global__ void gated_norm_forward_kernel(GatedNorm op, Output y) {
  wait_for_earlier_kernels();
  const auto [row, column, active] = locate(op, block_from_the_end());
  const Floats<8> x = gated_norm(load(op.x.row(row) + column), load(op.z.row(row) + column),
                                 load(op.weight + column % kHeadWidth), op.eps, op.sigmoid_gate);
  if (active) {
    store(y.row(row) + column, x);
  }
}

__global__ void __launch_bounds__(kThreads, 4)
    gated_norm_backward_kernel(GatedNorm op, Input d_y, Output d_x, Output d_z, float* d_weight) {
  wait_for_earlier_kernels();
  const Floats<8> weight = load(op.weight + threadIdx.x % kHeadLanes * 8);
  Floats<8> d_gain = {};
  const uint32_t blocks = blocks_for(op.rows * op.heads, kHeadsPerBlock);
  for (uint32_t block = blockIdx.x; block < blocks; block += gridDim.x) {
    const auto [row, column, active] = locate(op, from_the_end(block, blocks));
    Floats<8> unit = load(op.x.row(row) + column);
    Floats<8> z = load(op.z.row(row) + column);
    Floats<8> grad = active ? load(d_y.row(row) + column) : Floats<8>{};
    const float scale = rsqrtf(warp_reduce(dot(unit, unit), kHeadLanes) / kHeadWidth + op.eps);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      unit[i] *= scale;
      const float gated = grad[i] * output_gate(z[i], op.sigmoid_gate);
      z[i] = grad[i] * unit[i] * weight[i] * output_gate_derivative(z[i], op.sigmoid_gate);
      d_gain[i] += gated * unit[i];
      grad[i] = gated * weight[i];
    }
    const float along_x = warp_reduce(dot(grad, unit), kHeadLanes) / kHeadWidth;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      grad[i] = scale * (grad[i] - unit[i] * along_x);
    }
    if (active) {
      store(d_x.row(row) + column, grad);
      store(d_z.row(row) + column, z);
    }
  }
  store_column_sums<kThreads>(d_gain, kHeadWidth, d_weight + blockIdx.x * kHeadWidth);
}

}  // namespace

void rms_norm_forward(const RmsNorm& op, Output y, cudaStream_t stream) {
  launch(rms_norm_forward_kernel, {dim3(op.rows, op.groups), row_threads(op.width)}, stream, op, y);
}

void rms_norm_backward(const RmsNorm& op, Input d_y, Input d_residual, Output d_x, float* d_weight,
                       int parts, cudaStream_t stream) {
  launch_early(rms_norm_backward_kernel, {dim3(parts, op.groups), row_threads(op.width)}, stream,
               op, d_y, d_residual, d_x, d_weight);
}

void gated_norm_forward(const GatedNorm& op, Output y, cudaStream_t stream) {
  launch_early(gated_norm_forward_kernel,
               {dim3(blocks_for(op.rows * op.heads, kHeadsPerBlock)), kThreads}, stream, op, y);
}

void gated_norm_backward(const GatedNorm& op, Input d_y, Output d_x, Output d_z, float* d_weight,
                         int parts, cudaStream_t stream) {
  launch_early(gated_norm_backward_kernel, {dim3(parts), kThreads}, stream, op, d_y, d_x, d_z,
               d_weight);
}

}  // namespace inphase::kernels
