#pragma once

#include "rl/aux_models.h"
#include "rl/rollout.h"
#include "rl/stopwatch.h"

namespace inphase {

/// The training phase of one RL step, as stages that the loop calls in order. Each minibatch is one
/// optimizer update. Per-target values are replicated on every rank, in float64 on the host.
class PolicyUpdate {
 public:
  /// Computes log-probabilities and values, and applies each group's baseline. With `scores_first`,
  /// all old log-probabilities are computed now, for a hook to see.
  PolicyUpdate(Trainer& policy, AuxModels& aux, const RunOptions& options,
               std::vector<Group> groups, const Review& review, int64_t steps_done,
               bool scores_first);

  /// Uses the algorithm's estimator, unless a hook has `given` the advantages.
  void find_advantages(const std::optional<Advantages>& given);

  int64_t minibatches() const { return std::ssize(minibatches_); }
  bool trains_policy() const;

  /// Does nothing without a critic.
  void update_critic(int64_t minibatch);

  /// Takes one update on the algorithm's loss, or on a custom loss's gradient if given.
  void update_policy(int64_t minibatch, const std::optional<LossGradient>& custom);

  Metrics metrics() const;

  // The inputs of hooks, for one minibatch or, given no minibatch, for the whole step.

  const std::vector<Group>& groups() const { return rollout_.groups(); }
  std::vector<Sample> samples(std::optional<int64_t> minibatch) const;
  std::vector<double> rewards(std::optional<int64_t> minibatch) const;
  PerTarget known_values(std::optional<int64_t> minibatch) const;

  /// Adds "current_log_probs" and "entropy" to the known values. All ranks must call it.
  PerTarget forward(int64_t minibatch) const;

  /// One mean for each sample.
  std::vector<double> mean_advantages() const;

 private:
  struct Minibatch {
    Range samples;
    Range targets;
    std::vector<Microbatch> microbatches;

    Tensor of(const Tensor& all) const {
      return all.defined() ? all.narrow(0, targets.begin, targets.size) : Tensor();
    }
  };

  Minibatch ranges_of(std::optional<int64_t> minibatch) const;
  void split();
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
  Stopwatch watch_;
  Rollout rollout_;
  Sequences sequences_;
  std::vector<Minibatch> minibatches_;
  std::vector<double> rewards_;  // one per sample, with the baseline applied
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
