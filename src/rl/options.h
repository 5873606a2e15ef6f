#pragma once

#include "rl/data_order.h"
#include "rl/policy_loss.h"
#include "rl/preference_loss.h"
#include "rl/trainer.h"

namespace inphase {

/// Which replies a step trains on.
struct CollectOptions {
  int64_t over_sampling{};   // groups that are started at once; 0: just as many as are needed
  bool filters{};            // whether the dynamic filter may drop groups
  bool partial{};            // partial rollouts: later steps resume a step's leftovers
  bool mask_older_tokens{};  // train only on a group's tokens of its newest policy version
  int64_t steps_ahead{};     // how many steps sampling runs ahead of training
  std::optional<int64_t> max_staleness;  // in steps; an older group is sampled anew

  /// Whether a step consumes a variable number of rows, and so ignores epoch boundaries.
  bool is_dynamic() const { return filters || over_sampling > 0; }
};

/// What a run needs to know beside its options.
struct RunSetup {
  Path model_folder;
  std::string model_name;  // the base model's name in an exported adapter
  Path teacher_folder;     // without it, a teacher's log-probabilities come with the verdicts
  Path out;                // receives checkpoints/ and model/; empty saves nothing
  Mesh mesh;
  SamplingOptions sampling;
  int64_t steps{};
  int64_t row_count{};
  std::string metadata;  // carried by every checkpoint
  ExportFiles export_files;
  std::vector<DataSet> sets;  // none unless the run mixes several
};

/// A run's options. Those that several stages use are parsed here; the rest are read by name.
struct RunOptions : Options, RunSetup {
  RunOptions(Options options, RunSetup setup);

  /// The rows or groups of a step, counted from 0. An epoch's last batch may be short.
  int64_t batch_size_at(int64_t step) const;

  double lr_at(int64_t step) const { return schedule.rate(step, steps); }
  double critic_lr_at(int64_t step) const;

  const Algorithm* algorithm = nullptr;  // null unless the run samples
  std::optional<PreferenceOptions> preferences;
  int64_t batch_size;
  LossMean loss_mean;
  Schedule schedule;
  CollectOptions collect;
  PolicyLossOptions policy_loss;
  double kl_reward_coef = 0;  // --kl-coef, if the algorithm reads it
};

}  // namespace inphase
