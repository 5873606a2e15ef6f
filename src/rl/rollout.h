#pragma once

#include "rl/losses.h"
#include "sample/request.h"

namespace inphase {

/// A step's sampled replies, group by group, with their rewards.
struct Rollout {
  std::vector<Prompt> prompts;
  std::vector<Reply> replies;
  std::vector<double> rewards;
  std::vector<double> advantages;

  int64_t group_size() const { return std::ssize(replies) / std::ssize(prompts); }
  int64_t reply_tokens() const;

  /// The replies [first, last) as examples whose targets are the sampled ids.
  std::vector<Example> examples(int64_t first, int64_t last, bool share_prompts) const;

  /// The advantages and sampled log-probabilities of those examples' targets.
  PolicyTargets targets(int64_t first, int64_t last, at::Device device) const;

  Metrics metrics() const;
};

}  // namespace inphase
