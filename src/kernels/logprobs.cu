// Scoring and its gradient. Scaled logits are in units of log2 until they are stored.

#include "kernels/common.cuh"
#include "kernels/logits.h"

namespace inphase::kernels {
namespace {

constexpr int kThreads = 512;
constexpr int kPiecesInFlight = 4;
constexpr int kSweep = kThreads * kPiecesInFlight * 8;
constexpr float kLn2 = 1.0F / kLog2E;

/// Padding for columns past the end. It is finite, so multiplying it by a zero weight gives no NaN.
constexpr uint32_t kTwoHugeNegatives = 0xf000f000U;

__device__ int piece_column(int first, int piece) {
  return first + (piece * kThreads + threadIdx.x) * 8;
}

__device__ void fetch(const Bf16* row, int first, int end, Packed<8> (&pieces)[kPiecesInFlight]) {
#pragma unroll
  for (int piece = 0; piece < kPiecesInFlight; ++piece) {
    const int column = piece_column(first, piece);
    pieces[piece] = column < end ? load_packed(row + column)
                                 : Packed<8>{kTwoHugeNegatives, kTwoHugeNegatives,
                                             kTwoHugeNegatives, kTwoHugeNegatives};
  }
}

/// Online softmax sums over scaled logits x, relative to their running maximum. Every rounding is
/// explicit, as exact mode needs the same bits from each kernel that uses this.
struct RunningSums {
  float peak = -1e20F;
  float all = 0;       // of 2^(x - peak)
  float kept = 0;      // the same, over the kept tokens
  float weighted = 0;  // of (x - peak) 2^(x - peak)

  __device__ void raise_peak(float new_peak) {
    const float shrink = exp2_fast(peak - new_peak);
    weighted = __fmul_rn(shrink, fmaf(peak - new_peak, all, weighted));
    all = __fmul_rn(all, shrink);
    kept = __fmul_rn(kept, shrink);
    peak = new_peak;
  }

  /// Returns the terms of `kept`.
  template <bool kFiltered>
  __device__ Floats<8> add(const Floats<8>& logits, float scale, float cutoff) {
    raise_peak(fmaxf(peak, __fmul_rn(greatest(logits), scale)));
    Floats<8> terms;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float exponent = fmaf(logits[i], scale, -peak);
      const float weight = exp2_fast(exponent);
      terms[i] = !kFiltered || logits[i] >= cutoff ? weight : 0.0F;
      all += weight;
      kept += terms[i];
      weighted = fmaf(weight, exponent, weighted);
    }
    return terms;
  }
};

/// Overwrites a thread's logits with 2^(x - level) before the row's sum is known, which bfloat16's
/// range allows. The level starts at the target's logit, and rises only if the target is very
/// unlikely.
class Weights {
 public:
  __device__ Weights(Bf16* row, float target) : row_(row), level_(ceilf(target)) {}

  __device__ float level() const { return level_; }

  /// Raises the level if `peak` needs it, and rescales the columns written before `end`.
  __device__ void make_room_for(float peak, int end) {
    constexpr float kHeadroom = 40;
    if (peak > level_ + kHeadroom) {
      raise_level(ceilf(peak), end);
    }
  }

  /// Levels are whole numbers, so the rescaling is exact.
  __device__ void raise_level(float level, int end) {
    const float shrink = exp2f(level_ - level);
#pragma unroll 1
    for (int column = piece_column(0, 0); column < end && level != level_; column += kThreads * 8) {
      write(column, load(row_ + column), shrink);
    }
    level_ = level;
  }

  __device__ void write(int column, Floats<8> weights, float factor) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      weights[i] *= factor;
    }
    store(row_ + column, weights);
  }

 private:
  Bf16* row_;
  float level_;
};

/// With kWritesGrads, the same pass overwrites the logits as `score_and_write_logit_grads` says.
template <bool kFiltered, bool kWritesGrads>
__global__ void __launch_bounds__(kThreads, 2)
    score_kernel(Logits logits, Scores scores, float* grad_factors) {
  wait_for_earlier_kernels();
  Bf16* row = logits.values.row(blockIdx.x);
  const float scale = logits.inverse_temperature * kLog2E;
  const float cutoff = kFiltered ? logits.cutoffs[blockIdx.x] : -INFINITY;
  const float target = row[scores.targets[blockIdx.x]];
  __syncthreads();  // before the target is overwritten

  RunningSums sums;
  Weights written(row, target * scale);
  for (int first = 0; first < logits.vocabulary; first += kSweep) {
    Packed<8> pieces[kPiecesInFlight];
    fetch(row, first, logits.vocabulary, pieces);
#pragma unroll
    for (int piece = 0; piece < kPiecesInFlight; ++piece) {
      const Floats<8> kept = sums.add<kFiltered>(pieces[piece].unpack(), scale, cutoff);
      if (const int column = piece_column(first, piece);
          kWritesGrads && column < logits.vocabulary) {
        written.make_room_for(sums.peak, column);
        written.write(column, kept, exp2_fast(sums.peak - written.level()));
      }
    }
  }
  if constexpr (kWritesGrads) {
    written.raise_level(block_reduce<Max>(written.level()), logits.vocabulary);
  }
  sums.raise_peak(block_reduce<Max>(sums.peak));
  const Floats<3> totals = block_reduce(Floats<3>{sums.all, sums.kept, sums.weighted});
  if (threadIdx.x > 0) {
    return;
  }
  const float exponent = fmaf(target, scale, -sums.peak);
  const float log_all = log2f(totals[0]);
  const float log_kept =
      kFiltered ? log2f(totals[1] + (target < cutoff ? exp2f(exponent) : 0.0F)) : log_all;
  const float logprob = (exponent - log_kept) * kLn2;
  scores.logprobs[blockIdx.x] = logprob;
  scores.entropy[blockIdx.x] = (log_all - totals[2] / totals[0]) * kLn2;
  scores.log_sum_kept[blockIdx.x] = (sums.peak + log_kept) * kLn2;
  scores.log_sum_all[blockIdx.x] = (sums.peak + log_all) * kLn2;
  if constexpr (kWritesGrads) {
    const float total = exp2f(sums.peak - written.level() + log_kept);
    row[scores.targets[blockIdx.x]] = total * expm1f(logprob);
    grad_factors[blockIdx.x] = -logits.inverse_temperature / total;
  }
}

/// A block takes one sweep of one row.
template <bool kEntropy>
__global__ void __launch_bounds__(kThreads)
    gradient_kernel(Logits logits, Scores scores, const float* d_logprobs, const float* d_entropy) {
  wait_for_earlier_kernels();
  const int sweeps = blocks_for(logits.vocabulary, kSweep);
  const int index = blockIdx.x / sweeps;
  const int first = blockIdx.x % sweeps * kSweep;
  Bf16* row = logits.values.row(index);
  Packed<8> pieces[kPiecesInFlight];
  fetch(row, first, logits.vocabulary, pieces);

  const float scale = logits.inverse_temperature;
  const float cutoff = logits.cutoffs != nullptr ? logits.cutoffs[index] : -INFINITY;
  const float pull = d_logprobs[index] * scale;
  const float spread = kEntropy ? d_entropy[index] * scale : 0.0F;
  const float log_sum_kept = scores.log_sum_kept[index];
  const float log_sum_all = scores.log_sum_all[index];
  const float entropy = scores.entropy[index];
  const int target = scores.targets[index];
  // expm1 gives 1 - p(target) without cancellation when p is near 1.
  const float target_pull = -pull * expm1f(scores.logprobs[index]);
#pragma unroll
  for (int piece = 0; piece < kPiecesInFlight; ++piece) {
    const int column = piece_column(first, piece);
    const Floats<8> x = pieces[piece].unpack();
    Floats<8> grad;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float push = x[i] >= cutoff ? -pull * exp_fast(x[i] * scale - log_sum_kept) : 0.0F;
      grad[i] = column + i == target ? target_pull : push;
      if constexpr (kEntropy) {
        const float logprob = x[i] * scale - log_sum_all;
        grad[i] -= spread * exp_fast(logprob) * (logprob + entropy);
      }
    }
    if (column < logits.vocabulary) {
      store(row + column, grad);
    }
  }
}

}  // namespace

void score_tokens(const Logits& logits, const Scores& scores, cudaStream_t stream) {
  launch(logits.cutoffs != nullptr ? score_kernel<true, false> : score_kernel<false, false>,
         {dim3(logits.rows), kThreads}, stream, logits, scores, nullptr);
}

void score_and_write_logit_grads(const Logits& logits, const Scores& scores, float* factors,
                                 cudaStream_t stream) {
  launch(logits.cutoffs != nullptr ? score_kernel<true, true> : score_kernel<false, true>,
         {dim3(logits.rows), kThreads}, stream, logits, scores, factors);
}

void replace_logits_by_gradient(const Logits& logits, const Scores& scores, const float* d_logprobs,
                                const float* d_entropy, cudaStream_t stream) {
  launch(d_entropy != nullptr ? gradient_kernel<true> : gradient_kernel<false>,
         {dim3(logits.rows * blocks_for(logits.vocabulary, kSweep)), kThreads}, stream, logits,
         scores, d_logprobs, d_entropy);
}

}  // namespace inphase::kernels
