#pragma once

#include <span>

#include "core/options.h"
#include "rl/sequences.h"

// Building blocks for advantage estimators. All tensors here are float64, on the host.
namespace inphase {

struct GroupRewards {
  /// Ignores NaN rewards.
  static GroupRewards of(std::span<const double> rewards);

  double count = 0;
  double mean = 0;
  double deviation = 0;
};

/// A reward becomes (reward - value) / divisor.
struct Baseline {
  double value = 0;
  double divisor = 1;
};

struct AdvantageInputs {
  const Sequences& sequences;
  Tensor rewards;  // one per sequence, with the baseline applied

  // For each target:
  Tensor penalties;  // --kl-coef times the KL to the reference model, or 0
  Tensor values;     // undefined without a critic
};

struct Advantages {
  Tensor advantages;
  Tensor returns;
};

/// Gives each target its sequence's reward.
Advantages spread_rewards(const AdvantageInputs& inputs, const Options& options);

/// Generalised advantage estimation. With values of 0 and a lambda of 1, it gives discounted
/// returns. Discounting runs over targets only, so it skips a tool's output.
Tensor gae(const AdvantageInputs& inputs, const Tensor& values, double gamma, double lambda);

/// Normalises to mean 0 and standard deviation 1, over the targets of all ranks.
Tensor whiten(const Tensor& advantages, const Sequences& sequences);

}  // namespace inphase
