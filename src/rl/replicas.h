#pragma once

#include "rl/collect.h"
#include "rl/policy.h"

namespace inphase {

/// Fills a rollout that has the same prompts on every rank. Each replica samples a share of them,
/// and its first rank rewards that share; then all ranks have everything. If any rank stops or a
/// reward fails, all throw as in `Mesh::together`. Returns the seconds that this rank sampled for.
double collect_everywhere(Policy& policy, SamplingOptions options, const Judge& judge,
                          Rollout& rollout);

/// The same without rewards.
std::vector<Reply> generate_everywhere(Policy& policy, std::vector<Prompt> prompts,
                                       const SamplingOptions& options,
                                       const std::function<bool()>& should_stop);

}  // namespace inphase
