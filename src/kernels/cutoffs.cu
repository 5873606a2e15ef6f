// Top-k and top-p cutoffs without sorting. Each block runs a radix search over the 65,536 bfloat16
// values, four bits a pass, for the highest cutoff that keeps enough of its row.

#include "kernels/common.cuh"
#include "kernels/logits.h"

namespace inphase::kernels {
namespace {

constexpr int kThreads = 1024;
constexpr int kCandidates = 16;

/// A rank indexes the bfloat16 values in ascending order. NaNs at either end map to infinities.
__device__ float value_of_rank(uint32_t rank) {
  const uint32_t bits =
      rank >= 0x8000U ? min(rank - 0x8000U, 0x7f80U) : min(0xffffU - rank, 0xff80U);
  return low_of(bits);
}

template <typename Visit>
__device__ void for_each_piece(const Logits& logits, Visit visit) {
  const Bf16* row = logits.values.row(blockIdx.x);
#pragma unroll 2
  for (int column = threadIdx.x * 8; column < logits.vocabulary; column += kThreads * 8) {
    visit(load(row + column));
  }
}

/// The highest cutoff whose kept logits weigh at least max(`share` * total weight, `amount`).
template <typename Weigh>
__device__ float search(const Logits& logits, float share, float amount, Weigh weigh) {
  uint32_t rank = 0;
#pragma unroll 1
  for (int shift = 12; shift >= 0; shift -= 4) {
    Floats<kCandidates> values;
#pragma unroll
    for (int c = 0; c < kCandidates; ++c) {
      values[c] = value_of_rank(rank + (c << shift));
    }
    Floats<kCandidates> weights = {};
    for_each_piece(logits, [&](const Floats<8>& x) {
      if (greatest(x) < values[0]) {
        return;
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float weight = weigh(x[i]);
#pragma unroll
        for (int c = 0; c < kCandidates; ++c) {
          weights[c] += x[i] >= values[c] ? weight : 0.0F;
        }
      }
    });
    weights = block_reduce(weights);
    if (shift == 12) {
      amount = fmaxf(amount, share * weights[0]);
    }
    int best = 0;
#pragma unroll
    for (int c = 1; c < kCandidates; ++c) {
      best = weights[c] >= amount ? c : best;
    }
    rank += best << shift;
  }
  return value_of_rank(rank);
}

__global__ void __launch_bounds__(kThreads)
    find_cutoffs_kernel(Logits logits, int top_k, float top_p, float* cutoffs) {
  wait_for_earlier_kernels();
  float cutoff = -INFINITY;
  if (top_k > 0) {
    cutoff = search(logits, 0, top_k, [](float /*x*/) { return 1.0F; });
  }
  if (top_p < 1) {
    float peak = -INFINITY;
    for_each_piece(logits, [&](const Floats<8>& x) { peak = fmaxf(peak, greatest(x)); });
    peak = block_reduce<Max>(peak);
    const float scale = logits.inverse_temperature * kLog2E;
    const float least = cutoff;
    cutoff = search(logits, top_p, 0,
                    [&](float x) { return x >= least ? exp2_fast((x - peak) * scale) : 0.0F; });
  }
  if (threadIdx.x == 0) {
    cutoffs[blockIdx.x] = cutoff;
  }
}

}  // namespace

void find_cutoffs(const Logits& logits, int top_k, float top_p, float* cutoffs,
                  cudaStream_t stream) {
  launch(find_cutoffs_kernel, {dim3(logits.rows), kThreads}, stream, logits, top_k, top_p, cutoffs);
}

}  // namespace inphase::kernels
