#pragma once

#include "rl/deal.h"
#include "rl/sequences.h"
#include "rl/trainer.h"

namespace inphase {

/// All that a rank knows of a sample that it does not train on.
struct Outline {
  double reward;
  int32_t targets;
  uint32_t rows : 31;  // see `added_rows`
  uint32_t starts_episode : 1;
};

/// A step's scored groups, flattened into training samples and cut into minibatches. Each rank has
/// an outline of every sample, and the tokens of its own. Every sample has an explicit `loss_mask`,
/// which is all zero if the sample is removed or its episode has no reward.
class Rollout {
 public:
  struct Options {
    bool mask_older_tokens = false;
    int64_t minibatches = 1;   // at most; each has about equally many whole episodes
    int64_t shown_groups = 0;  // how many the first rank gets whole
    const Grammars* grammars = nullptr;
  };

  struct Minibatch {
    Range samples;  // among the step's
    Deal deal;
    Range own;  // among this rank's
  };

  /// Takes the groups from their holders to the ranks that train on them. All ranks must call it.
  Rollout(const Trainer& trainer, std::vector<Group> groups, const Review& review, Options options);

  const Mesh& mesh() const { return mesh_; }
  const std::vector<Minibatch>& minibatches() const { return minibatches_; }

  // Of the whole step:

  const std::vector<Outline>& outlines() const { return outlines_; }

  /// The samples of each episode, and the episodes of each group.
  const std::vector<Range>& episodes() const { return episodes_; }
  const std::vector<Range>& members() const { return members_; }

  /// For each episode, the mean reward of its segments.
  std::vector<double> episode_rewards() const;

  /// The first groups, on the first rank.
  const std::vector<Group>& shown() const { return shown_; }

  // Of this rank's samples:

  const std::vector<Sample>& own() const { return own_; }
  std::vector<Example> examples(Range own) const;
  Sequences sequences(Range own) const;

  /// Float64 [targets]: each target's weight in the mean loss of its minibatch, or else of the
  /// step's samples `among`. An episode counts once.
  Tensor weights(const Minibatch& minibatch, LossMean mean, std::optional<Range> among = {}) const;

  /// Selects the targets from per-token values, as float64 [targets]. Undefined if a sample with
  /// targets lacks the values, on any rank. All ranks must call it.
  Tensor at_targets(const std::function<const std::vector<float>&(const Sample&)>& values) const;

  /// Float64: from a value for each of the step's samples, those of this rank's.
  Tensor own_part(const std::vector<double>& of_step) const;

  /// The reverse, for the step's first `count` samples. All ranks must call it.
  std::vector<double> from_all_ranks(const Tensor& of_own, int64_t count) const;

 private:
  void index(const std::vector<int64_t>& sample_counts);
  void split(int64_t count);
  void take_own(Held<Sample> held);

  const Mesh& mesh_;
  const Grammars* grammars_;
  std::vector<Outline> outlines_;
  std::vector<Range> episodes_;
  std::vector<Range> members_;
  std::vector<Minibatch> minibatches_;
  std::vector<Group> shown_;
  std::vector<Sample> own_;
  std::vector<int64_t> own_places_;  // among the step's samples
};

}  // namespace inphase
