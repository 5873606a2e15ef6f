#pragma once

#include "rl/hooks.h"
#include "rl/losses.h"
#include "rl/sequences.h"

namespace inphase {

/// A step's judged groups, as the samples to train on. Every sample's `loss_mask` is spelt out, and
/// is all zero if the sample is removed or its episode has no reward.
class Rollout {
 public:
  Rollout(std::vector<Group> groups, const Review& review, bool mask_older_tokens);
  Rollout(const Rollout&) = delete;
  Rollout& operator=(const Rollout&) = delete;

  const std::vector<Group>& groups() const { return groups_; }
  Range all() const { return {0, std::ssize(samples_)}; }
  const Sample& operator[](int64_t index) const { return *samples_[index]; }

  /// The samples of each episode, and the episodes of each group.
  const std::vector<Range>& episodes() const { return episodes_; }
  const std::vector<Range>& members() const { return members_; }

  /// For each episode, the mean reward of its segments.
  std::vector<double> episode_rewards() const;

  /// At most `count` runs of samples, with about equally many whole episodes.
  std::vector<Range> split(int64_t count) const;

  // Of a run of samples:
  std::vector<Sample> copy(Range samples) const;
  std::vector<Example> examples(Range samples) const;
  Sequences sequences(Range samples) const;

  /// Float64 [targets]: each target's weight in a mean over the run, where an episode counts once.
  Tensor weights(Range samples, LossMean mean) const;

  /// Float64 [all targets], picked from a value for each token of each reply. Undefined if a sample
  /// with targets has none.
  Tensor at_targets(const std::function<const std::vector<float>&(const Sample&)>& values) const;

 private:
  void index();

  std::vector<Group> groups_;
  std::vector<Sample*> samples_;
  std::vector<Range> episodes_;
  std::vector<Range> members_;
};

}  // namespace inphase
