#pragma once

#include "rl/hooks.h"
#include "rl/losses.h"
#include "rl/sequences.h"

namespace inphase {

/// A step's scored groups, flattened into training samples. Every sample has an explicit
/// `loss_mask`, which is all zero if the sample is removed or its episode has no reward.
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

  /// Splits the samples into at most `count` ranges with about equally many whole episodes.
  std::vector<Range> split(int64_t count) const;

  // Each of these takes a range of samples:
  std::vector<Sample> copy(Range samples) const;
  std::vector<Example> examples(Range samples) const;
  Sequences sequences(Range samples) const;

  /// Float64 [targets]: each target's weight in the range's mean loss. An episode counts once.
  Tensor weights(Range samples, LossMean mean) const;

  /// Selects the targets from per-token values, as float64 [all targets]. Undefined if a sample
  /// with targets lacks the values.
  Tensor at_targets(const std::function<const std::vector<float>&(const Sample&)>& values) const;

 private:
  void index();

  std::vector<Group> groups_;
  std::vector<Sample*> samples_;
  std::vector<Range> episodes_;
  std::vector<Range> members_;
};

}  // namespace inphase
