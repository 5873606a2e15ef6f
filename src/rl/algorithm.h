#pragma once

#include "core/options.h"
#include "rl/advantages.h"

namespace inphase {

struct Clipping {
  double low{};
  double high{};
  std::optional<double> dual;
};

/// For each target.
struct PolicyTerm {
  Tensor loss;
  Tensor is_clipped;
};

/// PPO's clipped objective, which most algorithms share.
PolicyTerm clipped_objective(const Tensor& ratios, const Tensor& logprobs, const Tensor& advantages,
                             const Clipping& clipping);

/// What sets one algorithm of reinforcement learning apart. Each has a file in algorithms/.
struct Algorithm {
  std::string name;

  /// What a group's rewards are compared with. Null leaves them as they are.
  Baseline (*baseline)(const GroupRewards& group, const Options& options) = nullptr;

  /// From the compared rewards to an advantage for each target.
  Advantages (*advantages)(const AdvantageInputs& inputs, const Options& options) = spread_rewards;

  decltype(&clipped_objective) policy_term = clipped_objective;

  bool uses_rewards = true;
  bool has_critic = false;
  bool whitens = false;             // the default of --whiten-advantages
  bool has_sequence_ratio = false;  // a token's ratio is the geometric mean of its sequence's
  bool has_kl_in_baseline = false;  // --kl-coef lowers whole rewards, before they are compared

  /// Those that it reads, of the options that not all algorithms do.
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
