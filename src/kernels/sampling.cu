// Two-level inverse-CDF sampling: one kernel sums the probability of each vocabulary tile, and the
// next picks a tile and then a token in it.

#include "kernels/common.cuh"
#include "kernels/logits.h"

namespace inphase::kernels {
namespace {

constexpr int kWeighThreads = 128;
constexpr int kPieces = kSamplingTile / 8 / kWeighThreads;
constexpr int kPickThreads = kSamplingTile / 8;

/// Logits that the filter drops, and columns past the end, read as minus infinity.
__device__ Floats<8> load_kept(const Logits& logits, int row, int column) {
  const bool inside = column < logits.vocabulary;
  const float cutoff = logits.cutoffs != nullptr ? logits.cutoffs[row] : -INFINITY;
  Floats<8> x = inside ? load(logits.values.row(row) + column) : Floats<8>{};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    x[i] = !inside || x[i] < cutoff ? -INFINITY : x[i];
  }
  return x;
}

__device__ float weight_of(const Logits& logits, float x, float peak) {
  return x == -INFINITY ? 0.0F : exp2_fast((x - peak) * (logits.inverse_temperature * kLog2E));
}

__global__ void weigh_tiles_kernel(Logits logits, float* tile_sums) {
  const int tiles = blocks_for(logits.vocabulary, kSamplingTile);
  const int row = blockIdx.x / tiles;
  const int first = blockIdx.x % tiles * kSamplingTile;
  wait_for_earlier_kernels();
  Floats<8> x[kPieces];
  float peak = -INFINITY;
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    x[piece] = load_kept(logits, row, first + (piece * kWeighThreads + threadIdx.x) * 8);
    peak = fmaxf(peak, greatest(x[piece]));
  }
  peak = block_reduce<Max>(peak);
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kPieces * 8; ++i) {
    sum += weight_of(logits, x[i / 8][i % 8], peak);
  }
  sum = block_reduce(sum);
  if (threadIdx.x == 0) {
    tile_sums[2 * blockIdx.x] = peak;
    tile_sums[2 * blockIdx.x + 1] = sum;
  }
}

struct Pick {
  int index;
  float remainder;  // where the uniform fell within the picked weight, again from 0 to 1
};

/// Picks among the block's weights, 8 for each thread. Whatever the rounding, it never picks a zero
/// weight unless all are zero or NaN.
__device__ Pick pick(const Floats<8>& weights, float uniform) {
  __shared__ float warp_sums[kWarp];
  __shared__ float remainder;
  float own = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    own += weights[i];
  }
  const float through_own = warp_running_sum(own);
  const float lanes_before = __shfl_up_sync(kAllLanes, through_own, 1);
  if (lane_id() == kWarp - 1) {
    warp_sums[warp_id()] = through_own;
  }
  __syncthreads();
  const float goal =
      uniform * warp_reduce(lane_id() < kPickThreads / kWarp ? warp_sums[lane_id()] : 0.0F);
  float before = warp_reduce(lane_id() < warp_id() ? warp_sums[lane_id()] : 0.0F) +
                 (lane_id() > 0 ? lanes_before : 0.0F);

  // The last weight that starts at or before the goal.
  Pick best = {-1, 0};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (weights[i] > 0 && before <= goal) {
      best = {static_cast<int>(threadIdx.x) * 8 + i, (goal - before) / weights[i]};
    }
    before += weights[i];
  }
  const int index = static_cast<int>(block_reduce<Max>(static_cast<float>(best.index)));
  if (index < 0 ? threadIdx.x == 0 : best.index == index) {
    remainder = best.remainder;
  }
  __syncthreads();
  return {max(index, 0), remainder};
}

__global__ void __launch_bounds__(kPickThreads) pick_token_kernel(Logits logits, Draws draws) {
  const int row = blockIdx.x;
  const int tiles = blocks_for(logits.vocabulary, kSamplingTile);
  const bool greedy = draws.uniforms == nullptr;
  wait_for_earlier_kernels();

  Floats<8> peaks;
  Floats<8> weights;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int tile = threadIdx.x * 8 + i;
    const float* sums = draws.tile_sums + 2 * (int64_t{row} * tiles + tile);
    peaks[i] = tile < tiles ? sums[0] : -INFINITY;
    weights[i] = tile < tiles ? sums[1] : 0.0F;
  }
  const float peak = block_reduce<Max>(greatest(peaks));
  float total = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    weights[i] *= weight_of(logits, peaks[i], peak);
    total += weights[i];
    // Greedy picking is a uniform of zero among the greatest logits.
    weights[i] = greedy ? (peaks[i] == peak ? 1.0F : 0.0F) : weights[i];
  }
  total = block_reduce(total);
  const Pick tile = pick(weights, greedy ? 0.0F : draws.uniforms[row]);

  const int first = tile.index * kSamplingTile;
  const Floats<8> x = load_kept(logits, row, first + threadIdx.x * 8);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    weights[i] = greedy ? (x[i] == peak ? 1.0F : 0.0F) : weight_of(logits, x[i], peak);
  }
  const int token = min(first + pick(weights, tile.remainder).index, logits.vocabulary - 1);
  if (threadIdx.x == 0) {
    const float logit = logits.values.row(row)[token];
    draws.tokens[row] = token;
    draws.logprobs[row] = (logit - peak) * logits.inverse_temperature - logf(total);
  }
}

}  // namespace

void sample_tokens(const Logits& logits, const Draws& draws, cudaStream_t stream) {
  const dim3 tiles(logits.rows * blocks_for(logits.vocabulary, kSamplingTile));
  launch(weigh_tiles_kernel, {tiles, kWeighThreads}, stream, logits, draws.tile_sums);
  launch(pick_token_kernel, {dim3(logits.rows), kPickThreads}, stream, logits, draws);
}

}  // namespace inphase::kernels
