#pragma once

#include <chrono>

#include "rl/collector.h"
#include "rl/policy_update.h"
#include "rl/supervised_update.h"
#include "train/divergence.h"

namespace inphase {

/// A step's groups, rewarded and in the order of their rows.
struct Collected {
  std::vector<Group> groups;
  Metrics metrics;
};

/// Where a run stands, and the stages of its steps, which python/inphase/training/loop.py calls in
/// their order. It resumes from the latest sound checkpoint under `out`, if there is one. Under
/// several ranks, all make the same calls.
class Run {
 public:
  explicit Run(RunOptions options);

  const RunOptions& options() const { return options_; }
  int64_t step() const { return state_.step; }
  Trainer& trainer() { return trainer_; }

  /// On the first rank: what was wrong with each checkpoint that resuming set aside.
  const std::vector<std::string>& remarks() const { return remarks_; }

  void begin_step();

  // SFT:
  std::vector<int64_t> take_rows();
  SupervisedUpdate supervised_update(const std::vector<Row>& rows);

  // Reinforcement learning:
  Collected collect(const RolloutHooks& hooks, RewardQueue& rewards);
  std::unique_ptr<PolicyUpdate> policy_update(std::vector<Group> groups, const Review& review,
                                              bool scores_first);

  /// Only now does the run move past the step's rows. Returns the metrics with the step's times.
  Metrics end_step(Metrics metrics);

  /// Throws Diverged if the step has wrecked the weights. Else it saves, if that is due.
  void save_if_due(const Metrics& metrics);

  /// Saves the last whole step, unless a later one has begun to update the weights. Weights that
  /// have diverged are never saved: it throws Diverged instead.
  void save(bool interim = false);

  /// From the last step's checkpoint.
  void export_results();

 private:
  int64_t all_updates() const;
  void check_step(const Metrics& metrics);
  void require_sound_weights();
  [[noreturn]] void give_up(const std::string& reason) const;
  void resume();
  const Mesh& mesh() const { return trainer_.mesh(); }

  RunOptions options_;
  Trainer trainer_;
  AuxModels aux_;
  DataOrder order_;
  ReplyMemory reply_memory_;
  bool lowers_nll_;  // SFT on its own loss, whose rise then shows divergence
  DivergenceCheck divergence_;
  std::vector<std::string> remarks_;

  // As of the last whole step:
  RunState state_;
  Buffer buffer_;
  int64_t all_updates_ = 0;
  int64_t skipped_in_a_row_ = 0;  // steps with an update that was not finite

  // Of the step that has begun:
  RunState next_state_;
  Buffer next_buffer_;
  Stopwatch watch_;
  double waiting_seconds_ = 0;  // for its groups

  int64_t checked_updates_ = 0;  // when the weights were last found sound
  int64_t saved_step_ = 0;
  std::optional<std::chrono::steady_clock::time_point> unsaved_since_;
};

}  // namespace inphase
