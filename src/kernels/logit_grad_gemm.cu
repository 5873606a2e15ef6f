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

struct Exponentiate {
  CUtensorMap logit_grads;
  LogitGradGemm op;
  bool is_repeat;

  /// For a thread's two rows.
  struct Start {
    float offsets[2];
    int targets[2];
  };

  __device__ bool is_wanted() const { return !is_repeat || *op.again != 0; }
  __device__ static int weight_row(int column, int half) {
    return column * kLogitGradColumns + half * kLogitGradColumns / 2;
  }

  __device__ Start start(int first_row) const {
    Start start;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + Tile::row_of_half(half);
      start.offsets[half] = row < op.factors.rows ? exponent_offset(op, row) : 0.0F;
      start.targets[half] = row < op.factors.rows ? op.targets[row] : -1;
    }
    return start;
  }

  __device__ void keep_targets(const Strip& sums, const Start& start, int row, int first) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int target = start.targets[half] - first;
      if (target < 0 || target >= kLogitGradColumns || target % 8 / 2 != lane_id() % 4) {
        continue;
      }
      const int wanted = target / 8 * 4 + 2 * half + target % 2;
      float logit = 0;
#pragma unroll
      for (int i = 0; i < Strip::kSize; ++i) {
        logit = Tile::half(i) == half && i == wanted ? sums[i] : logit;
      }
      op.target_logits[row + Tile::row_of_half(half)] = Bf16{logit};
    }
  }

  /// Rounds the logits to bfloat16, to match the sampler's.
  __device__ Operand logits_of(const Tile& tile, int first) const {
    Operand logits = to_operand(tile);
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

  template <typename Writer>
  __device__ void operator()(const Strip& products, const Start& start, int row, int column,
                             Writer& writer) const {
    keep_targets(products, start, row, column * kLogitGradColumns);
    const float scale = exponent_scale(op);
    Sums sums[2];
    uint32_t peaks[2] = {kTwoHugeNegatives, kTwoHugeNegatives};
#pragma unroll
    for (int tile = 0; tile < kStripTiles; ++tile) {
      const int first = column * kLogitGradColumns + tile * kTile;
      const Operand logits = logits_of(products.tiles[tile], first);
#pragma unroll
      for (int i = 0; i < Tile::kSize; i += 2) {
        peaks[Tile::half(i)] = greater_pairs(peaks[Tile::half(i)], logits.pairs[i / 2]);
      }
      const auto weigh = [&](int i) {
        const float exponent = fmaf(logits[i], scale, start.offsets[Tile::half(i)]);
        const float weight = exp2_fast(exponent);
        Sums& own = sums[Tile::half(i)];
        own.all += weight;
        own.weighted = fmaf(weight, exponent, own.weighted);
        return weight;
      };
      writer.store(logit_grads, row, first, make_operand(weigh));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Sums total = {warp_reduce(sums[half].all, 4), warp_reduce(sums[half].weighted, 4),
                          warp_reduce<Max>(fmaxf(low_of(peaks[half]), high_of(peaks[half])), 4)};
      const int own_row = row + Tile::row_of_half(half);
      if (lane_id() % 4 == 0 && own_row < op.factors.rows) {
        partial_sums(op, column, own_row) = total;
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
  const CUtensorMap logit_grads = make_result_map(op.logit_grads, factors.rows, factors.outputs);
  for (const bool is_repeat : {false, true}) {
    multiply_fused(factors, blocks_for(factors.outputs, kLogitGradColumns),
                   Exponentiate{logit_grads, op, is_repeat}, stream);
    launch(add_rows_up_kernel, {dim3(blocks_for(factors.rows, kWarp)), kSummingWarps * kWarp},
           stream, op, is_repeat);
  }
}

}  // namespace inphase::kernels
