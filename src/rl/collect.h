#pragma once

#include "rl/rollout.h"
#include "sample/sampler.h"

namespace inphase {

/// The caller's part in a rollout. Both functions are only ever called on the caller's thread.
struct Judge {
  /// `prompts[i]` is the prompt that `replies[i]` answers. A call gets whole groups.
  std::function<std::vector<double>(const std::vector<int64_t>& prompts,
                                    const std::vector<Reply>& replies)>
      rewards;
  std::function<bool()> should_stop;
};

// Both fill the replies and rewards of a rollout that has its prompts, and return the seconds that
// sampling took.

/// Rewards everything once sampling is over.
double collect_in_turn(Sampler& sampler, const SamplingOptions& options, const Judge& judge,
                       Rollout& rollout);

/// Samples on another thread, and rewards each group as it ends.
double collect_overlapped(Sampler& sampler, const SamplingOptions& options, const Judge& judge,
                          Rollout& rollout);

}  // namespace inphase
