// A block takes 32 columns, and each of its warps every 32nd row.

#include "kernels/common.cuh"
#include "kernels/sum_parts.h"

namespace inphase::kernels {
namespace {

__global__ void sum_parts_kernel(const float* parts, int count, int width, float* sums) {
  __shared__ float by_warp[kWarp][kWarp + 1];
  const int first_column = blockIdx.x * kWarp;
  wait_for_earlier_kernels();
  float sum = 0;
  if (first_column + lane_id() < width) {
#pragma unroll 8
    for (int64_t row = warp_id(); row < count; row += kWarp) {
      sum += parts[row * width + first_column + lane_id()];
    }
  }
  by_warp[lane_id()][warp_id()] = sum;
  __syncthreads();
  const float total = warp_reduce(by_warp[warp_id()][lane_id()]);
  if (lane_id() == 0 && first_column + warp_id() < width) {
    sums[first_column + warp_id()] = total;
  }
}

}  // namespace

void sum_parts(const float* parts, int count, int width, float* sums, cudaStream_t stream) {
  launch_early(sum_parts_kernel, {dim3(blocks_for(width, kWarp)), kWarp * kWarp}, stream, parts,
               count, width, sums);
}

}  // namespace inphase::kernels
