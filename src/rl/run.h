#pragma once

#include "rl/data_order.h"
#include "rl/policy.h"
#include "rl/rollout.h"
#include "train/optimizer.h"
#include "train/passes.h"

namespace inphase {

struct RunOptions {
  enum class Algorithm { kGrpo, kSft };

  Path model_folder;
  std::string model_name;  // by which an exported adapter names its base
  Path out;                // receives checkpoints/ and model/; empty saves nothing
  LoadOptions load;
  bool random_weights = false;
  uint64_t seed = 0;

  Algorithm algorithm = Algorithm::kGrpo;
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
  PolicyLossOptions policy_loss;
  bool std_normalization = true;
  bool share_prompts = true;
  bool routing_replay = false;
  int64_t updates_per_step = 1;

  int64_t save_every = 0;        // 0: only at the end and on a stop
  int64_t keep_checkpoints = 0;  // 0: all
  std::string notes;             // carried by every checkpoint
};

/// One row of the data set: a whole conversation for SFT, or a prompt for RL.
struct Row {
  Tokens tokens;
  std::vector<uint8_t> loss_mask;
  int64_t max_new_tokens = 0;
};

std::vector<Example> as_examples(const std::vector<Row>& rows);
std::vector<Prompt> as_prompts(const std::vector<Row>& rows);

/// What the loop asks of its caller, who has the text.
struct Hooks {
  std::function<std::vector<Row>(const std::vector<int64_t>& indices)> rows;
  /// `indices[i]` is the row that `replies[i]` answers. A call gets whole groups, and on a
  /// GPU it comes while other replies are still being sampled.
  std::function<std::vector<double>(const std::vector<int64_t>& indices,
                                    const std::vector<Reply>& replies)>
      rewards;
  /// Called before the step's checkpoint is saved.
  std::function<void(int64_t step, const Metrics& metrics)> after_step;
  std::function<bool()> should_stop;
};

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
  /// One optimizer update's share of a step.
  struct Update {
    std::vector<Microbatch> microbatches;
    PolicyTargets targets;
  };

  Metrics take_step(const Hooks& hooks);
  Metrics supervised_step(const std::vector<Row>& rows);
  Metrics policy_step(const std::vector<Row>& rows, const std::vector<int64_t>& indices,
                      const Hooks& hooks);
  std::vector<Update> prepare_updates(const Rollout& rollout);
  Metrics optimize(std::vector<Microbatch> microbatches, ops::Distribution distribution,
                   const TokenLoss& loss, const MetricSums& sums);
  void save();
  void resume();
  void export_results() const;
  const Mesh& mesh() const { return policy_.model->mesh(); }

  RunOptions options_;
  Policy policy_;
  std::unique_ptr<Model> reference_;
  Optimizer optimizer_;
  DataOrder order_;
  RunState state_;
  int64_t saved_step_ = 0;
  bool mid_update_ = false;  // the weights are ahead of state_
};

}  // namespace inphase
