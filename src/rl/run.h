#pragma once

#include "rl/collector.h"
#include "rl/companions.h"

namespace inphase {

std::vector<Example> as_examples(const std::vector<Row>& rows);
std::vector<Prompt> as_prompts(const std::vector<Row>& rows);

/// The training loop. It resumes from the latest checkpoint under `out`, if there is one. Under
/// several ranks, each runs it with the same options and hooks that give the same rows.
class Run {
 public:
  explicit Run(RunOptions options);

  int64_t step() const { return state_.step; }
  Policy& policy() { return policy_; }

  /// Trains to the last step, saves and exports: true. Or saves on a stop request: false. An
  /// exception saves the last whole step too, unless it struck in the middle of the updates.
  bool run(const Hooks& hooks);

 private:
  Metrics take_step(const Hooks& hooks, Referee& referee);
  Metrics supervised_step(const Hooks& hooks, RunState& next);
  Metrics policy_step(const Hooks& hooks, Referee& referee, RunState& next, Buffer& next_buffer);
  std::vector<Optimizer*> optimizers();
  int64_t all_updates();
  void save();
  void resume();
  void export_results() const;
  const Mesh& mesh() const { return policy_.model->mesh(); }

  RunOptions options_;
  Policy policy_;
  Companions companions_;
  Trainee trainee_;
  DataOrder order_;

  // As of the last whole step:
  RunState state_;
  Buffer buffer_;
  int64_t all_updates_ = 0;

  int64_t saved_step_ = 0;
};

}  // namespace inphase
