#pragma once

#include <span>

#include "rl/sequences.h"

// From rewards to an advantage for each target. Tensors here are float64, on the host.
namespace inphase {

struct AdvantageOptions {
  enum class Estimator {
    kGroup,              // GRPO, GSPO and CISPO
    kLeaveOneOut,        // RLOO
    kReturns,            // REINFORCE++
    kGroupMeanBaseline,  // REINFORCE++ with a baseline
    kCritic,             // PPO
    kNone,               // distillation alone
  };

  Estimator estimator = Estimator::kGroup;
  bool subtract_mean = true;
  bool divide_by_deviation = true;
  double kl_coef = 0;  // of the KL as a part of the reward
  double gamma = 1;
  double lambda = 1;
  std::optional<double> distill_coef;
  bool whiten = false;

  bool rewards_kl() const {
    return kl_coef > 0 && estimator != Estimator::kGroup && estimator != Estimator::kNone;
  }
};

/// One group's rewards against their baseline. A NaN takes no part, and becomes 0.
std::vector<double> compare_rewards(std::span<const double> rewards,
                                    const AdvantageOptions& options);

struct AdvantageInputs {
  Tensor rewards;  // for each sequence, from `compare_rewards`

  // For each target:
  Tensor kl;      // undefined unless it is part of the reward
  Tensor values;  // undefined without a critic
};

struct Advantages {
  Tensor advantages;
  Tensor returns;
};

/// Discounting runs over targets only, so it skips a tool's output.
Advantages estimate_advantages(const Sequences& sequences, const AdvantageInputs& inputs,
                               const AdvantageOptions& options);

/// To a mean of 0 and a deviation of 1.
Tensor whiten(const Tensor& advantages);

}  // namespace inphase
