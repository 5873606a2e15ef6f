#pragma once

#include <cstdint>

namespace inphase::kernels {

/// Rounding draws from SplitMix64, whose state grows by this for every two elements.
inline constexpr uint64_t kRoundingStride = 0x9e3779b97f4a7c15ULL;

struct AdamWStep {
  float lr;
  float beta1;
  float beta2;
  float eps;
  float weight_decay;
  float mean_correction;    // 1 / (1 - beta1^t)
  float square_correction;  // 1 / (1 - beta2^t)
  float grad_scale;         // from clipping
  uint64_t rounding_seed;

  /// For the part of a tensor from an even index on: it is rounded as it would be in the whole.
  AdamWStep from_element(int64_t first) const {
    AdamWStep part = *this;
    part.rounding_seed += static_cast<uint64_t>(first / 2) * kRoundingStride;
    return part;
  }
};

}  // namespace inphase::kernels
