#pragma once

#include "rl/rollout.h"

namespace inphase {

/// Reward, length and staleness metrics. `version` is that of the policy being trained. All ranks
/// must call it.
Metrics describe(const Rollout& rollout, int64_t version);

/// "pass@k" for k = 1, 2, 4 and so on, averaged over the groups with at least k rewards. A reward
/// of 1 is a pass, and NaNs are ignored.
Metrics pass_rates(const std::vector<std::vector<double>>& groups);

}  // namespace inphase
