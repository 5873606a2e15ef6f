#pragma once

#include "rl/rollout.h"

namespace inphase {

/// Of rewards, lengths and staleness, for a rollout that weights of this version train on.
Metrics describe(const Rollout& rollout, int64_t version);

/// "pass@k" for k = 1, 2, 4 and so on: the chance that any of k of a group's rewards is 1, as a
/// mean over the groups that have so many. A NaN takes no part.
Metrics pass_rates(const std::vector<std::vector<double>>& groups);

}  // namespace inphase
