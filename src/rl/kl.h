#pragma once

#include "core/types.h"

namespace inphase {

/// Log-ratios are clamped before the exponential. Clamping its result instead would leave an
/// infinity in the backward pass.
inline constexpr double kMaxExponent = 20;

inline Tensor bounded_exp(const Tensor& exponent) {
  return exponent.clamp(-kMaxExponent, kMaxExponent).exp();
}

enum class KlEstimator { kK1, kK2, kK3, kLowVariance };

/// The per-token KL estimate from `gap`, the policy's log-probability minus the reference's.
/// `factors` may be undefined.
inline Tensor estimate_kl(const Tensor& gap, KlEstimator estimator, const Tensor& factors = {}) {
  Tensor kl = gap;
  if (estimator == KlEstimator::kK2) {
    kl = gap.square() / 2;
  } else if (estimator != KlEstimator::kK1) {
    const Tensor bounded = gap.clamp_min(-kMaxExponent);
    kl = at::expm1(-bounded) + bounded;
  }
  if (factors.defined()) {
    kl = kl * factors;
  }
  return estimator == KlEstimator::kLowVariance ? kl.clamp(-10, 10) : kl;
}

}  // namespace inphase
