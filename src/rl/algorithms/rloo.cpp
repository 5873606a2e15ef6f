// RLOO: a reply's baseline is the mean reward of the others in its group.

#include "rl/algorithm.h"

namespace inphase {
namespace {

/// A reward minus the others' mean equals n / (n - 1) * (reward - group mean).
Baseline leave_one_out(const GroupRewards& group, const Options& /*options*/) {
  return {group.mean, group.count > 1 ? (group.count - 1) / group.count : 1};
}

}  // namespace

Algorithm rloo() {
  return {.name = "rloo",
          .baseline = leave_one_out,
          .has_kl_in_baseline = true,
          .options = {"kl_coef", "eps_clip_c"}};
}

}  // namespace inphase
