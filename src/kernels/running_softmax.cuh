#pragma once

#include "kernels/tile.cuh"

namespace inphase::kernels {

/// The online softmax of a warpgroup's 64 queries, 64 keys at a time. A row's bits depend only on
/// its own scores, which exact mode relies on.
template <int kWidth>
class RunningSoftmax {
 public:
  using Sums = Tile[kWidth / kTile];

  /// Returns the unnormalised probabilities, and rescales the output accumulator to match.
  __device__ Operand update(const Tile& scores, Sums& output) {
    Operand weights[1];
    update({scores}, output, weights);
    return weights[0];
  }

  /// The same for N times 64 keys at once.
  template <int N>
  __device__ void update(const Tile (&scores)[N], Sums& output, Operand (&weights)[N]) {
    Floats<2> highest = {-INFINITY, -INFINITY};
#pragma unroll
    for (int i = 0; i < N * Tile::kSize; ++i) {
      highest[Tile::half(i)] =
          fmaxf(highest[Tile::half(i)], scores[i / Tile::kSize][i % Tile::kSize]);
    }
    // Lazy rescaling: the running maximum is updated only once a score exceeds it by kSlack.
    constexpr float kSlack = 4;
    Floats<2> peak;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float candidate = __fmul_rn(warp_reduce<Max>(highest[half], 4), kScale);
      peak[half] = candidate > peak_[half] + kSlack ? candidate : peak_[half];
    }
    if (__any_sync(kAllLanes, peak[0] != peak_[0] || peak[1] != peak_[1])) {
      raise_peak(peak, output);
    }
#pragma unroll
    for (int tile = 0; tile < N; ++tile) {
      Tile powers;
#pragma unroll
      for (int i = 0; i < Tile::kSize; ++i) {
        powers[i] = exp2_fast(fmaf(scores[tile][i], kScale, -peak_[Tile::half(i)]));
        total_[Tile::half(i)] += powers[i];
      }
      weights[tile] = to_operand(powers);
    }
  }

  /// Returns the normalising factors of the thread's two output rows. Writes the log-sum-exp of the
  /// first `rows` rows to `log_sums`, unless that is null.
  __device__ Floats<2> finish(float* log_sums, int rows) const {
    Floats<2> factors;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = warp_reduce(total_[half], 4);
      const int row = Tile::row_of_half(half);
      factors[half] = total == 0 ? 0.0F : __fdividef(1.0F, total);
      if (log_sums != nullptr && lane_id() % 4 == 0 && row < rows) {
        log_sums[row] = (peak_[half] + __log2f(total)) * (1.0F / kLog2E);
      }
    }
    return factors;
  }

 private:
  static_assert(kWidth == 64 || kWidth == 128 || kWidth == 256);
  static constexpr float kRootOfWidth = kWidth == 64 ? 8 : kWidth == 256 ? 16 : 11.313708499F;
  static constexpr float kScale = kLog2E / kRootOfWidth;

  __device__ void raise_peak(const Floats<2>& peak, Sums& output) {
    Floats<2> shrink;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      shrink[half] = exp2_fast(peak_[half] - peak[half]);
      total_[half] = __fmul_rn(total_[half], shrink[half]);
    }
    peak_ = peak;
#pragma unroll
    for (Tile& tile : output) {
      assign(tile, [&](int i) { return tile[i] * shrink[Tile::half(i)]; });
    }
  }

  // For each of the thread's two rows.
  Floats<2> peak_ = {-INFINITY, -INFINITY};  // in units of log2
  Floats<2> total_ = {};                     // over this thread's columns
};

}  // namespace inphase::kernels
