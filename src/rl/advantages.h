#pragma once

#include <span>

#include "core/options.h"
#include "rl/sequences.h"

// What algorithms make their advantages from. Tensors here are float64, on the host.
namespace inphase {

struct GroupRewards {
  /// A NaN takes no part.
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
  Tensor rewards;  // for each sequence, against its baseline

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

/// To a mean of 0 and a deviation of 1.
Tensor whiten(const Tensor& advantages);

}  // namespace inphase
