// A block takes 8 rows of the weight, and its warps split K. Both operands load straight into MMA
// fragments, 16 bytes at a time, since permuting K does not change a dot product.

#include "kernels/mma.cuh"
#include "kernels/thin_gemm.h"

namespace inphase::kernels {
namespace {

constexpr int kBlockOutputs = 8;
constexpr int kMaxWarps = 8;
constexpr int kLoads = 8;  // in flight for each thread
constexpr int kLoadWidth = 32;
constexpr int kWarpWidth = kLoads * kLoadWidth;

/// A null row reads as zeros.
__device__ void fetch(const Bf16* row, int first, int end, Packed<8> (&pieces)[kLoads]) {
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const int column = first + i * kLoadWidth + lane_id() % 4 * 8;
    pieces[i] = row != nullptr && column < end ? load_packed(row + column) : Packed<8>{};
  }
}

__global__ void __launch_bounds__(kMaxWarps* kWarp) thin_gemm_kernel(ThinGemm op, Output out) {
  __shared__ float by_warp[kMaxWarps][kThinRows * kBlockOutputs];
  const int warps = blockDim.x / kWarp;
  const int sweep = warps * kWarpWidth;
  const int first_output = blockIdx.x * kBlockOutputs;
  const Bf16* weight = op.weight.row(first_output + lane_id() / 4);
  const Bf16* x = lane_id() / 4 < op.rows ? op.x.row(lane_id() / 4) : nullptr;

  // The weights stream in while the kernels before this one are still at work.
  Packed<8> weights[kLoads];
  fetch(weight, warp_id() * kWarpWidth, op.inputs, weights);
  for (int first = warp_id() * kWarpWidth + sweep; first < op.inputs; first += sweep) {
    const int line = first + lane_id() % 4 * (kWarpWidth / 4);
    if (line < op.inputs) {
      prefetch(weight + line);
    }
  }
  wait_for_earlier_kernels();

  float sums[4] = {};
  for (int first = warp_id() * kWarpWidth; first < op.inputs; first += sweep) {
    Packed<8> inputs[kLoads];
    fetch(x, first, op.inputs, inputs);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
#pragma unroll
      for (int w = 0; w < 4; w += 2) {
        const uint32_t left[4] = {inputs[i].pairs[w], 0, inputs[i].pairs[w + 1], 0};
        mma_16x8x16(sums, left, weights[i].pairs[w], weights[i].pairs[w + 1]);
      }
    }
    fetch(weight, first + sweep, op.inputs, weights);
  }
  by_warp[warp_id()][2 * lane_id()] = sums[0];
  by_warp[warp_id()][2 * lane_id() + 1] = sums[1];
  __syncthreads();

  for (int index = threadIdx.x; index < op.rows * kBlockOutputs; index += blockDim.x) {
    const int row = index / kBlockOutputs;
    const int column = first_output + index % kBlockOutputs;
    float sum = op.residual.data != nullptr ? float{op.residual.row(row)[column]} : 0.0F;
    for (int warp = 0; warp < warps; ++warp) {
      sum += by_warp[warp][index];
    }
    out.row(row)[column] = sum;
  }
}

}  // namespace

void thin_gemm(const ThinGemm& op, Output out, cudaStream_t stream) {
  // As few sweeps as possible, and those as even as possible.
  const int64_t pieces = blocks_for(op.inputs, kWarpWidth);
  const int64_t warps = blocks_for(pieces, blocks_for(pieces, kMaxWarps));
  launch(thin_gemm_kernel, {dim3(op.outputs / kBlockOutputs), dim3(warps * kWarp)}, stream, op,
         out);
}

}  // namespace inphase::kernels
