#include "kernels/common.cuh"
#include "kernels/copy_blocks.h"

namespace inphase::kernels {
namespace {

constexpr int kThreads = 512;
constexpr int kParts = 16;  // thread blocks that share one copy

__global__ void copy_blocks_kernel(const __grid_constant__ BlockCopies op) {
  wait_for_earlier_kernels();
  const BlockCopies::Array& array = op.arrays[blockIdx.y];
  const int64_t words = array.block_bytes / sizeof(uint4);
  const int copy = blockIdx.x / kParts;
  const uint4* __restrict__ from = static_cast<const uint4*>(array.data) + op.from[copy] * words;
  uint4* __restrict__ to = static_cast<uint4*>(array.data) + op.to[copy] * words;
#pragma unroll 4
  for (int64_t word = blockIdx.x % kParts * kThreads + threadIdx.x; word < words;
       word += kParts * kThreads) {
    to[word] = from[word];
  }
}

}  // namespace

void copy_blocks(const BlockCopies& op, cudaStream_t stream) {
  launch(copy_blocks_kernel, {dim3(op.count * kParts, op.array_count), kThreads}, stream, op);
}

}  // namespace inphase::kernels
