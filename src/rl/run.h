#pragma once

#include <chrono>

#include "rl/collector.h"
#include "rl/companions.h"
#include "train/divergence.h"

namespace inphase {

std::vector<Example> as_examples(const std::vector<Row>& rows);
std::vector<Prompt> as_prompts(const std::vector<Row>& rows);

/// Float32 [targets]: the rows' weights.
Tensor target_factors(const std::vector<Row>& rows);

/// The training loop. It resumes from the latest sound checkpoint under `out`, if there is one.
/// Under several ranks, each runs it with the same options and hooks that give the same rows.
class Run {
 public:
  explicit Run(RunOptions options);

  int64_t step() const { return state_.step; }
  Policy& policy() { return policy_; }

  /// On the first rank: what was wrong with each checkpoint that resuming set aside.
  const std::vector<std::string>& remarks() const { return remarks_; }

  /// Trains to the last step, saves and exports: true. Or saves on a stop request: false. An
  /// exception saves the last whole step too, unless it struck in the middle of the updates.
  /// Weights that have diverged are never saved: a run with an `out` throws Diverged instead.
  bool run(const Hooks& hooks);

 private:
  Metrics take_step(const Hooks& hooks, Referee& referee);
  Metrics supervised_step(const Hooks& hooks, RunState& next);
  Metrics policy_step(const Hooks& hooks, Referee& referee, RunState& next, Buffer& next_buffer);
  std::vector<Optimizer*> optimizers();
  int64_t all_updates();
  void check_step(const Metrics& metrics);
  void require_sound_weights();
  [[noreturn]] void give_up(const std::string& reason) const;
  void save_if_due(double step_seconds);
  void save(bool interim = false);
  void resume();
  void export_results() const;
  const Mesh& mesh() const { return policy_.model->mesh(); }

  RunOptions options_;
  Policy policy_;
  Companions companions_;
  Trainee trainee_;
  DataOrder order_;
  ReplyMemory reply_memory_;
  DivergenceCheck divergence_;
  std::vector<std::string> remarks_;

  // As of the last whole step:
  RunState state_;
  Buffer buffer_;
  int64_t all_updates_ = 0;
  int64_t skipped_in_a_row_ = 0;  // steps with an update that was not finite

  int64_t checked_updates_ = 0;  // when the weights were last found sound
  int64_t saved_step_ = 0;
  std::chrono::steady_clock::time_point saved_at_;
};

}  // namespace inphase
