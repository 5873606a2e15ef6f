#pragma once

#include "checkpoint/model_folder.h"
#include "rl/advantages.h"
#include "rl/policy_loss.h"
#include "sample/request.h"
#include "train/activation_budget.h"
#include "train/optimizer.h"

namespace inphase {

/// Which replies a step trains on.
struct CollectOptions {
  int64_t over_sampling = 0;       // groups that are started at once; 0: just as many as are needed
  bool filters = false;            // verdicts may drop groups
  bool partial = false;            // later steps carry on what a step did not need
  bool mask_older_tokens = false;  // only the newest weights' tokens in a group are targets
  int64_t steps_ahead = 0;         // that are sampled before a step trains
  std::optional<int64_t> max_staleness;  // in steps; an older group is sampled anew

  /// Whether a step takes as many rows as it needs to, and so knows nothing of epochs.
  bool is_dynamic() const { return filters || over_sampling > 0; }
};

struct CriticOptions {
  double lr = 1e-5;
  double value_clip = 0.2;
  int64_t warmup_steps = 0;  // in which only the critic learns
};

struct RunOptions {
  Path model_folder;
  std::string model_name;  // by which an exported adapter names its base
  Path out;                // receives checkpoints/ and model/; empty saves nothing
  LoadOptions load;
  bool random_weights = false;
  uint64_t seed = 0;

  bool supervised = false;
  int64_t steps = 1;
  int64_t row_count = 1;
  int64_t batch_size = 1;
  bool shuffle = true;

  int64_t microbatch_tokens = 8192;
  Recompute recompute = Recompute::kWhenMemoryIsShort;
  LossMean loss_mean = LossMean::kSequence;
  OptimizerOptions optimizer;
  Schedule schedule;

  SamplingOptions sampling;
  CollectOptions collect;
  AdvantageOptions advantages;
  PolicyLossOptions policy_loss;
  CriticOptions critic;
  Path teacher_folder;  // without it, a teacher's log-probabilities come with the verdicts
  bool share_prompts = true;
  int64_t updates_per_step = 1;

  int64_t save_every = 0;        // in steps; 0 is off
  double save_seconds = 0;       // the most training that may go unsaved; 0 is off
  int64_t keep_checkpoints = 0;  // 0: all
  std::string notes;             // carried by every checkpoint
  ExportFiles export_files;

  /// The rows or groups of a step, counted from 0. An epoch's last batch may be short.
  int64_t batch_size_at(int64_t step) const {
    const int64_t left = row_count - step % ceil_div(row_count, batch_size) * batch_size;
    return collect.is_dynamic() ? batch_size : std::min(batch_size, left);
  }
};

}  // namespace inphase
