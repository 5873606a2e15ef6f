// The GEMM stores exp(logit - level) before any row's sum is known, which bfloat16's range allows,
// and a second kernel reduces each row. A row's level starts at its target's logit. If that proves
// far too low, it is raised and both kernels rerun; otherwise their second launches exit at once.

#include "kernels/fused_gemm.cuh"

namespace inphase::kernels {
namespace logit_gradient {

static_assert(kLogitGradColumns == kStripColumns);

constexpr float kHeadroom = 60;  // in units of log2, as exponents are
constexpr float kLn2 = 1.0F / kLog2E;

/// Padding for columns past the end. It is finite, so multiplying it by a zero weight gives no NaN.
constexpr uint32_t kTwoHugeNegatives = 0xf000f000U;

/// Partial softmax sums over some logits of a row, where e is a logit's base-2 exponent.
struct alignas(16) Sums {
  float all = 0;           // of 2^e
  float weighted = 0;      // of e 2^e
  float peak = -INFINITY;  // the greatest logit

  __device__ void add(const Sums& other) {
    all += other.all;
    weighted += other.weighted;
    peak = fmaxf(peak, other.peak);
  }
};

__device__ Sums& partial_sums(const LogitGradGemm& op, int column, int64_t row) {
  return reinterpret_cast<Sums*>(op.partial_sums)[column * op.factors.rows + row];
}

__device__ float exponent_scale(const LogitGradGemm& op) {
  return op.inverse_temperature * kLog2E;
}

__device__ float exponent_offset(const LogitGradGemm& op, int64_t row) {
  return __fmul_rn(-op.levels[row], exponent_scale(op));
}

__device__ uint32_t greater_pairs(uint32_t a, uint32_t b) {
  uint32_t result;
  asm("max.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  return result;
}

/// It takes the logits in bfloat16, as the sampler does. A part is one tile of them.
struct Exponentiate {
  static constexpr Major kWeightMajor = Major::kOuter;

  /// For a thread's two rows.
  struct State {
    float offsets[2];
    int targets[2];
    float all[2];
    float weighted[2];
    uint32_t peaks[2];  // each two bfloat16 values
  };

  CUtensorMap logit_grads;
  LogitGradGemm op;
  bool is_repeat;

  __device__ bool is_wanted() const { return !is_repeat || *op.again != 0; }
  __device__ static int weight_row(int column, int half) {
    return column * kLogitGradColumns + half * kLogitGradColumns / 2;
  }

  __device__ void prepare(int part, const RoundedStrip& strip, State& state,
                          Staging& /*staging*/) const {
    if (part > 0) {
      return;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = strip.row + Tile::row_of_half(half);
      state.offsets[half] = row < op.factors.rows ? exponent_offset(op, row) : 0.0F;
      state.targets[half] = row < op.factors.rows ? op.targets[row] : -1;
      state.all[half] = state.weighted[half] = 0;
      state.peaks[half] = kTwoHugeNegatives;
    }
  }

  __device__ void finish(int part, const RoundedStrip& strip, State& state,
                         Staging& staging) const {
    const int first = strip.column * kLogitGradColumns + part * kTile;
    const Operand logits = padded(strip.tiles[part], first);
    keep_targets(logits, state, strip.row, first);
#pragma unroll
    for (int i = 0; i < Tile::kSize; i += 2) {
      state.peaks[Tile::half(i)] = greater_pairs(state.peaks[Tile::half(i)], logits.pairs[i / 2]);
    }
    const float scale = exponent_scale(op);
    const auto weigh = [&](int i) {
      const int half = Tile::half(i);
      const float exponent = fmaf(logits[i], scale, state.offsets[half]);
      const float weight = exp2_fast(exponent);
      state.all[half] += weight;
      state.weighted[half] = fmaf(weight, exponent, state.weighted[half]);
      return weight;
    };
    Staging::reclaim();
    staging.store(0, logit_grads, strip.row, first, make_operand(weigh));
    if (part == kStripTiles - 1) {
      keep_sums(strip, state);
    }
  }

  /// `first` is the tile's first column.
  __device__ Operand padded(Operand logits, int first) const {
    if (first + kTile > op.factors.outputs) {
#pragma unroll
      for (int i = 0; i < Tile::kSize; i += 2) {
        if (first + Tile::column(i) >= op.factors.outputs) {
          logits.pairs[i / 2] = kTwoHugeNegatives;
        }
      }
    }
    return logits;
  }

  __device__ void keep_targets(const Operand& logits, const State& state, int row,
                               int first) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int target = state.targets[half] - first;
      if (target < 0 || target >= kTile || target % 8 / 2 != lane_id() % 4) {
        continue;
      }
      // With a test for equality, the compiler would index the registers through local memory.
      uint32_t pair = 0;
#pragma unroll
      for (int block = 0; block < kTile / 8; ++block) {
        pair = target >= 8 * block ? logits.pairs[2 * block + half] : pair;
      }
      op.target_logits[row + Tile::row_of_half(half)] =
          target % 2 == 0 ? low_of(pair) : high_of(pair);
    }
  }

  __device__ void keep_sums(const RoundedStrip& strip, const State& state) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float peak = fmaxf(low_of(state.peaks[half]), high_of(state.peaks[half]));
      const Sums total = {warp_reduce(state.all[half], 4), warp_reduce(state.weighted[half], 4),
                          warp_reduce<Max>(peak, 4)};
      const int row = strip.row + Tile::row_of_half(half);
      if (lane_id() % 4 == 0 && row < op.factors.rows) {
        partial_sums(op, strip.column, row) = total;
      }
    }
  }
};

constexpr int kSummingWarps = 32;

/// Each lane takes a row, and the warps divide its partial sums between them.
__global__ void __launch_bounds__(kSummingWarps* kWarp)
    add_rows_up_kernel(LogitGradGemm op, bool is_repeat) {
  __shared__ float4 by_warp[kSummingWarps][kWarp];
  wait_for_earlier_kernels();
  if (is_repeat && *op.again == 0) {
    return;
  }
  const int64_t row = int64_t{blockIdx.x} * kWarp + lane_id();
  const int columns = row < op.factors.rows ? blocks_for(op.factors.outputs, kLogitGradColumns) : 0;
  Sums sums;
#pragma unroll 4
  for (int column = warp_id(); column < columns; column += kSummingWarps) {
    sums.add(partial_sums(op, column, row));
  }
  by_warp[warp_id()][lane_id()] = {sums.all, sums.weighted, sums.peak};
  __syncthreads();
  if (warp_id() > 0 || columns == 0) {
    return;
  }
  for (int warp = 1; warp < kSummingWarps; ++warp) {
    const float4 part = by_warp[warp][lane_id()];
    sums.add({part.x, part.y, part.z});
  }

  const auto exponent = [&](float logit) {
    return fmaf(logit, exponent_scale(op), exponent_offset(op, row));
  };
  if (!is_repeat && fabsf(exponent(sums.peak)) > kHeadroom) {
    op.levels[row] = sums.peak;
    *op.again = 1;
    return;
  }
  const float log_all = log2f(sums.all);
  // The quotient is exactly 1 for a target that is certain, wherever its level lies.
  const float own = exponent(op.target_logits[row]);
  const float logprob = own > -kHeadroom ? logf(exp2_fast(own) / sums.all) : (own - log_all) * kLn2;
  op.logprobs[row] = logprob;
  op.entropy[row] = (log_all - sums.weighted / sums.all) * kLn2;
  op.logit_grads.row(row)[op.targets[row]] = sums.all * expm1f(logprob);
  op.grad_factors[row] = -op.inverse_temperature / sums.all;
}

}  // namespace logit_gradient

void logit_grad_gemm(const LogitGradGemm& op, cudaStream_t stream) {
  using logit_gradient::add_rows_up_kernel, logit_gradient::Exponentiate,
      logit_gradient::kSummingWarps;
  const Factors& factors = op.factors;
  const CUtensorMap logit_grads = make_staging_map(op.logit_grads, factors.rows, factors.outputs);
  for (const bool is_repeat : {false, true}) {
    multiply_fused(factors, blocks_for(factors.outputs, kLogitGradColumns),
                   Exponentiate{logit_grads, op, is_repeat}, stream);
    launch_early(add_rows_up_kernel, {dim3(blocks_for(factors.rows, kWarp)), kSummingWarps * kWarp},
                 stream, op, is_repeat);
  }
}

}  // namespace inphase::kernels
