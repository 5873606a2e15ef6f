// REINFORCE++ with a baseline: the reward less its group's mean, less each token's KL penalty.

#include "rl/algorithm.h"

namespace inphase {
namespace {

Baseline group_mean(const GroupRewards& group, const Options& options) {
  return {options.flag("reward_normalization") ? group.mean : 0};
}

Advantages penalise_tokens(const AdvantageInputs& inputs, const Options& /*options*/) {
  const Tensor returns = inputs.sequences.spread(inputs.rewards) - inputs.penalties;
  return {returns, returns};
}

}  // namespace

Algorithm reinforce_baseline() {
  return {.name = "reinforce++-baseline",
          .baseline = group_mean,
          .advantages = penalise_tokens,
          .whitens = true,
          .options = {"reward_normalization", "kl_coef", "eps_clip_c"}};
}

}  // namespace inphase
