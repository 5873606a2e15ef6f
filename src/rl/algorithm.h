#pragma once

#include "core/options.h"
#include "rl/advantages.h"

namespace inphase {

struct Clipping {
  double low{};
  double high{};
  std::optional<double> dual;
};

/// The policy loss of each target token.
struct PolicyTerm {
  Tensor loss;
  Tensor is_clipped;
};

/// PPO's clipped objective, which most algorithms share.
PolicyTerm clipped_objective(const Tensor& ratios, const Tensor& logprobs, const Tensor& advantages,
                             const Clipping& clipping);

/// The parts in which RL algorithms differ. Each algorithm has a file in algorithms/.
struct Algorithm {
  std::string name;

  /// Computes a group's baseline. If null, rewards are used unchanged.
  Baseline (*baseline)(const GroupRewards& group, const Options& options) = nullptr;

  /// Turns the rewards, after the baseline, into an advantage for each target.
  Advantages (*advantages)(const AdvantageInputs& inputs, const Options& options) = spread_rewards;

  decltype(&clipped_objective) policy_term = clipped_objective;

  bool uses_rewards = true;
  bool has_critic = false;
  bool whitens = false;             // the default of --whiten-advantages
  bool has_sequence_ratio = false;  // a token's ratio is the geometric mean of its sequence's
  bool has_kl_in_baseline = false;  // the KL penalty is taken off rewards before the baseline

  /// The algorithm-specific options that this algorithm reads.
  std::vector<std::string> options;
};

// Each is a function `Algorithm NAME()` in algorithms/NAME.cpp.
#define INPHASE_FOR_EACH_ALGORITHM(X) \
  X(grpo)                             \
  X(gspo)                             \
  X(cispo)                            \
  X(rloo)                             \
  X(reinforce_baseline)               \
  X(reinforce)                        \
  X(ppo)                              \
  X(distill)

#define INPHASE_DECLARE_ALGORITHM(name) Algorithm name();
INPHASE_FOR_EACH_ALGORITHM(INPHASE_DECLARE_ALGORITHM)
#undef INPHASE_DECLARE_ALGORITHM

const std::vector<Algorithm>& all_algorithms();

/// Refuses an unknown name.
const Algorithm& find_algorithm(const std::string& name);

}  // namespace inphase
