#pragma once

#include <chrono>

#include "rl/collector.h"
#include "rl/policy_update.h"
#include "rl/preference_batch.h"
#include "rl/supervised_update.h"
#include "train/divergence.h"

namespace inphase {

/// A step's groups, rewarded and in the order of their rows.
struct Collected {
  std::vector<Group> groups;
  Metrics metrics;
};

/// A run's progress, and the stages of a step, which python/inphase/training/loop.py calls in
/// order. It resumes from the latest valid checkpoint under `out`, if any. All ranks make the same
/// calls.
class Run {
 public:
  explicit Run(RunOptions options);

  const RunOptions& options() const { return options_; }
  int64_t step() const { return state_.step; }
  Trainer& trainer() { return trainer_; }

  /// On the first rank: why each checkpoint that was skipped on resuming is invalid.
  const std::vector<std::string>& remarks() const { return remarks_; }

  void begin_step();

  // SFT. Each replica reads only a share of the step's rows.
  std::vector<int64_t> take_rows();
  std::vector<int64_t> upcoming_rows();  // after `take_rows`: those of the next step
  SupervisedUpdate supervised_update(std::vector<Row> rows);

  // Preferences:

  /// The rows of each of the next `steps` steps, as far as the run goes.
  std::vector<std::vector<int64_t>> rows_ahead(int64_t steps);

  /// The starting model. Under LoRA the run keeps one, which shares the frozen weights. Otherwise
  /// it is the policy until that is first updated, and from then on is read from its folder, so it
  /// should be dropped before a step's gradients need the memory.
  std::shared_ptr<const Model> reference();
  bool keeps_reference() const { return aux_.reference != nullptr; }

  /// `batch` has the first rows of `rows_ahead`.
  Metrics preference_update(PreferenceBatch& batch, const std::optional<Tensor>& reference_scores);

  // Reinforcement learning:
  Collected collect(const RolloutHooks& hooks, RewardQueue& rewards);
  std::unique_ptr<PolicyUpdate> policy_update(std::vector<Group> groups, const Review& review,
                                              Shown shown);

  /// Commits the step's position in the data. Returns the metrics with the step's timings added.
  Metrics end_step(Metrics metrics);

  /// Begins a checkpoint if one is due. Throws Diverged if the step has wrecked the weights.
  void save_if_due(const Metrics& metrics);

  /// Saves the last whole step, unless a later one has begun to update the weights. Weights that
  /// have diverged are never saved: it throws Diverged instead. Returns once all is on the disk.
  void save();

  /// Exports the model and any adapter from the last step's checkpoint.
  void export_results();

 private:
  Range own_rows() const;
  int64_t all_updates() const;
  void check_step(const Metrics& metrics);
  void require_sound_weights();
  [[noreturn]] void give_up(const std::string& reason);
  void start_saving(bool interim, bool may_go_on);
  void finish_saving();
  void resume();
  const Mesh& mesh() const { return trainer_.mesh(); }
  const Mesh& sampling_mesh() const { return trainer_.policy().sampling_mesh(); }

  RunOptions options_;
  Trainer trainer_;
  AuxModels aux_;
  DataOrder order_;
  ReplyMemory reply_memory_;
  bool lowers_nll_;  // true for SFT without a custom loss, where a rising loss signals divergence
  DivergenceCheck divergence_;
  std::vector<std::string> remarks_;

  // As of the last whole step:
  RunState state_;
  Buffer buffer_;
  int64_t all_updates_ = 0;
  int64_t skipped_in_a_row_ = 0;  // steps with an update that was not finite

  // For the step in progress:
  RunState next_state_;
  Buffer next_buffer_;
  Stopwatch watch_;
  double waiting_seconds_ = 0;  // time spent collecting groups

  int64_t checked_updates_ = 0;     // when the weights were last found sound
  int64_t saved_step_ = 0;          // of the last checkpoint that was begun
  std::unique_ptr<Saving> saving_;  // until it is finished
  bool may_prune_ = false;          // once it is
  std::optional<std::chrono::steady_clock::time_point> unsaved_since_;
};

}  // namespace inphase
