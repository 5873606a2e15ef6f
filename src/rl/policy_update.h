#pragma once

#include "rl/aux_models.h"
#include "rl/rollout.h"
#include "rl/score_centering.h"
#include "rl/stopwatch.h"

namespace inphase {

/// What the first rank gets of a step, beyond its own share.
struct Shown {
  int64_t groups = 0;       // the first so many, to be recorded
  bool all_values = false;  // for an advantage or loss hook, which also sees every group
};

/// The training phase of one RL step, as stages that the loop calls in order. Each minibatch is one
/// optimizer update. A rank has the per-target values of its own samples, in float64 on the host.
/// All ranks make the same calls, unless a method says otherwise.
class PolicyUpdate {
 public:
  /// Computes log-probabilities and values, and applies each group's baseline.
  PolicyUpdate(Trainer& policy, AuxModels& aux, const RunOptions& options,
               std::vector<Group> groups, const Review& review, int64_t steps_done, Shown shown);

  /// Uses the algorithm's estimator, unless a hook has `given` the advantages. Only the first
  /// rank's values count, here and for a custom loss's gradient.
  void find_advantages(const std::optional<Advantages>& given);

  int64_t minibatches() const { return std::ssize(minibatches_); }
  bool trains_policy() const;

  /// Does nothing without a critic.
  void update_critic(int64_t minibatch);

  /// Takes one update on the algorithm's loss, or on a custom loss's gradient if given.
  void update_policy(int64_t minibatch, const std::optional<LossGradient>& custom);

  Metrics metrics() const;

  // The inputs of hooks, for one minibatch or, given no minibatch, for the whole step. Only the
  // first rank gets them, and it may call the first three alone.

  std::vector<Group> recorded_groups() const;
  std::vector<Sample> samples(std::optional<int64_t> minibatch) const;
  std::vector<double> rewards(std::optional<int64_t> minibatch) const;
  PerTarget known_values(std::optional<int64_t> minibatch) const;

  /// Adds "current_log_probs" and "entropy" to the known values.
  PerTarget forward(int64_t minibatch) const;

  /// One mean for each sample of the recorded groups.
  std::vector<double> mean_advantages() const;

 private:
  struct Minibatch : Rollout::Minibatch {
    Range targets;  // among this rank's
    std::vector<Microbatch> microbatches;
    std::optional<LikeliestTokens> likeliest;  // for score centering

    Tensor of(const Tensor& all) const {
      return all.defined() ? all.narrow(0, targets.begin, targets.size) : Tensor();
    }
  };

  std::span<const Minibatch> one_or_all(std::optional<int64_t> minibatch) const;
  Range samples_of(std::optional<int64_t> minibatch) const;
  Tensor scatter(const Tensor& of_step) const;
  void pack();
  void score_targets(bool scores_first);
  Tensor score_each(const std::function<Tensor(const Minibatch&)>& score_one) const;
  Tensor teacher_logprobs() const;
  Tensor kl_to_reference() const;
  void compare_within_groups();
  void report(const char* name, const Tensor& values);
  Metrics update_by_algorithm(int64_t minibatch, double lr);
  void add_metrics(const Metrics& of_minibatch, const char* time_name);

  Trainer& policy_;
  AuxModels& aux_;
  const RunOptions& options_;
  int64_t steps_done_;
  Shown shown_;
  Stopwatch watch_;
  Rollout rollout_;
  Sequences sequences_;
  std::vector<Minibatch> minibatches_;
  std::vector<double> rewards_;  // one for each of the step's samples, with the baseline applied
  Metrics metrics_;

  Tensor sampled_;
  Tensor old_;
  bool first_old_is_known_ = false;  // else the first update's own pass gives its part of `old_`
  Tensor reference_;
  Tensor teacher_;
  Tensor top_k_weights_;  // of the KL to the teacher; undefined without --distill-top-k
  Tensor values_;
  Advantages estimates_;
};

}  // namespace inphase
