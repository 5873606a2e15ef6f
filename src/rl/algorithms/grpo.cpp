// GRPO: a reply's advantage is its reward, standardised within its group.

#include "rl/algorithm.h"

namespace inphase {
namespace {

Baseline standardise(const GroupRewards& group, const Options& options) {
  if (!options.flag("reward_normalization")) {
    return {};
  }
  return {group.mean, options.flag("std_normalization") ? group.deviation + 1e-6 : 1};
}

}  // namespace

Algorithm grpo() {
  return {.name = "grpo",
          .baseline = standardise,
          .options = {"reward_normalization", "std_normalization", "eps_clip_c"}};
}

}  // namespace inphase
