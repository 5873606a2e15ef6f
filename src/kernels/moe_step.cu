#include "kernels/common.cuh"
#include "kernels/moe_step.h"

namespace inphase::kernels {
namespace {

/// How many of the first `count` merits, a multiple of 4, come before the one at `own`.
__device__ int place_among(const float* merits, int count, int own) {
  const float merit = merits[own];
  int place = 0;
#pragma unroll 2
  for (int first = 0; first < count; first += 4) {
    const Floats<4> others = load<4>(merits + first);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      place += (first + i < own ? others[i] >= merit : others[i] > merit) ? 1 : 0;
    }
  }
  return place;
}

/// A block takes a token, and a thread an expert. Each warp's best experts go on to a second round.
__global__ void __launch_bounds__(kMostTopKExperts) route_top_k_kernel(TopKRouting op) {
  __shared__ alignas(16) float merits[kMostTopKExperts];
  __shared__ alignas(16) float finalists[kMostTopKExperts];
  const int expert = threadIdx.x;
  const bool exists = expert < op.experts;
  const int warp_finalists = (op.per_token + 3) / 4 * 4;
  wait_for_earlier_kernels();
  const float logit = exists ? op.logits[int64_t{blockIdx.x} * op.experts + expert] : -INFINITY;
  const bool takes_sigmoids = op.selection_bias != nullptr;
  const float score = takes_sigmoids && exists ? 1.0F / (1.0F + expf(-logit)) : logit;
  const float merit = takes_sigmoids && exists ? score + op.selection_bias[expert] : score;
  // A NaN comes first, so that every place is filled, and the weights pass it on.
  merits[expert] = isnan(merit) ? INFINITY : merit;
  __syncwarp();
  const int in_warp = place_among(merits + warp_id() * kWarp, kWarp, lane_id());
  const int finalist = warp_id() * warp_finalists + in_warp;
  if (in_warp < warp_finalists) {
    finalists[finalist] = merits[expert];
  }
  __syncthreads();

  const int warps = blockDim.x / kWarp;
  const float peak =
      warp_reduce<Max>(lane_id() < warps ? finalists[lane_id() * warp_finalists] : -INFINITY);
  const int place =
      in_warp < op.per_token ? place_among(finalists, warps * warp_finalists, finalist) : in_warp;
  const bool chosen = exists && place < op.per_token;
  const float weight = takes_sigmoids ? score : expf(logit - peak);
  float total = block_reduce(chosen || !op.normalise ? weight : 0.0F);
  if (takes_sigmoids) {
    total = op.normalise ? total + 1e-20F : 1.0F;
  }
  if (chosen) {
    op.choices[blockIdx.x * op.per_token + place] = expert;
    op.weights[blockIdx.x * op.per_token + place] = op.scale * weight / total;
  }
}

constexpr int kSumThreads = 64;

__device__ Floats<8> sum_of_columns(const ExpertSum& op, int row, int column) {
  const auto fetch = [&](Input rows) {
    return rows.data != nullptr ? load(rows.row(row) + column) : Floats<8>{};
  };
  Floats<8> sum = fetch(op.residual);
  const Floats<8> shared = fetch(op.shared);
  const float gate = op.shared_gate.data != nullptr ? sigmoid(*op.shared_gate.row(row)) : 1.0F;
  const auto add = [&](const Floats<8>& x, float weight) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sum[i] += weight * x[i];
    }
  };
#pragma unroll 8
  for (int copy = row * op.per_token; copy < (row + 1) * op.per_token; ++copy) {
    add(load(op.copies.row(copy) + column), op.weights != nullptr ? op.weights[copy] : 1.0F);
  }
  add(shared, gate);
  return sum;
}

__global__ void sum_experts_kernel(ExpertSum op, Output out) {
  const int row = blockIdx.y;
  const int column = static_cast<int>(thread_id()) * 8;
  const bool active = column < op.width;
  const bool begins_norm = op.norm.weight != nullptr;
  const Floats<8> gain = active && begins_norm ? load(op.norm.weight + column) : Floats<8>{};
  wait_for_earlier_kernels();
  Floats<8> sum = active ? sum_of_columns(op, row, column) : Floats<8>{};
  if (active) {
    store(out.row(row) + column, sum);
  }
  if (!begins_norm) {
    return;
  }
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float stored = Bf16{sum[i]};
    squares += stored * stored;
    sum[i] = stored * (gain[i] + op.norm.weight_offset);
  }
  if (active) {
    store(op.norm.weighted.row(row) + column, sum);
  }
  squares = warp_reduce(squares);
  if (lane_id() == 0) {
    op.norm.squares.row(thread_id() / kWarp)[row] = squares;
  }
}

}  // namespace

int expert_sum_norm_parts(int width) {
  return static_cast<int>(blocks_for(width / 8, kSumThreads)) * (kSumThreads / kWarp);
}

void route_top_k(const TopKRouting& op, cudaStream_t stream) {
  launch(route_top_k_kernel, {dim3(op.rows), dim3(blocks_for(op.experts, kWarp) * kWarp)}, stream,
         op);
}

void sum_experts(const ExpertSum& op, Output out, cudaStream_t stream) {
  const dim3 blocks(blocks_for(op.width / 8, kSumThreads), op.rows);
  launch(sum_experts_kernel, {blocks, kSumThreads}, stream, op, out);
}

}  // namespace inphase::kernels
