#pragma once

#include "rl/companions.h"
#include "rl/rollout.h"

namespace inphase {

/// One step's learning from its groups: the passes that score them, their advantages, and the
/// updates. Values for each target are whole on every rank, in float64 on the host.
class Lesson {
 public:
  Lesson(const Model& policy, Companions& companions, const RunOptions& options, const Hooks& hooks,
         std::vector<Group> groups, int64_t steps_done);

  Metrics learn(Trainee& trainee);

 private:
  /// One optimizer update's share of the step.
  struct Update {
    Range samples;
    Range targets;
    std::vector<Microbatch> microbatches;

    Tensor of(const Tensor& all) const {
      return all.defined() ? all.narrow(0, targets.begin, targets.size) : Tensor();
    }
  };

  void plan_updates();
  void score_targets();
  Tensor score_updates(const std::function<Tensor(const Update&)>& score_one) const;
  Tensor teacher_logprobs() const;
  Tensor kl_to_reference() const;
  void compare_within_groups();
  void find_advantages();
  void report(const char* name, const Tensor& values);
  PerTarget known_values(const Update& update) const;
  Metrics update_policy(Trainee& trainee, const Update& update, double lr) const;
  Metrics update_by_hook(Trainee& trainee, const Update& update, double lr) const;
  const Mesh& mesh() const { return policy_.mesh(); }

  const Model& policy_;
  Companions& companions_;
  const RunOptions& options_;
  const Hooks& hooks_;
  int64_t steps_done_;
  Review review_;
  Rollout rollout_;
  Sequences sequences_;
  std::vector<Update> updates_;
  std::vector<double> rewards_;  // of each sample, against its baseline
  Metrics metrics_;

  Tensor sampled_;
  Tensor old_;
  bool first_old_is_known_ = false;  // else the first update's own pass gives its part of `old_`
  Tensor reference_;
  Tensor teacher_;
  Tensor values_;
  Advantages estimates_;
};

}  // namespace inphase
