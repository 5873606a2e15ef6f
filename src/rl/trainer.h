#pragma once

#include "checkpoint/saving.h"
#include "core/options.h"
#include "rl/conversation.h"
#include "rl/losses.h"
#include "rl/replicas.h"
#include "train/optimizer.h"
#include "train/passes.h"

namespace inphase {

struct TrainerOptions {
  static TrainerOptions read(const Options& options, Path model_folder, Mesh mesh);

  Path model_folder;
  LoadOptions load;
  std::optional<uint64_t> random_seed;  // if set, weights are initialised randomly, not loaded
  int64_t microbatch_tokens{};
  Recompute recompute{};
  bool share_prompts{};
  OptimizerOptions optimizer;
  bool adds_score_head{};  // makes a reward model of a language model
};

/// A model with its optimizer and its sampler. Every training loop is a client of this class. Under
/// several ranks, all make the same calls with the same arguments, and get the same results.
class Trainer {
 public:
  explicit Trainer(TrainerOptions options);

  /// `group_size` replies to each prompt.
  std::vector<Reply> sample(const std::vector<Prompt>& prompts, const SamplingOptions& options,
                            const Watcher& watcher = {});

  /// Samples the turns of episodes as they are asked for. Returns the prefix cache's hit rate.
  double sample_turns(const SamplingOptions& options, const Conversation& conversation,
                      const std::function<bool()>& should_stop);

  /// Packs this rank's share of the examples into microbatches, which passes may reuse.
  std::vector<Microbatch> pack(std::vector<Example> examples);

  /// The same, but each rank of DP passes only its own examples, and later gets only their scores.
  std::vector<Microbatch> pack_own(std::vector<Example> examples);

  /// The rows that each example adds to those before it, when they are packed.
  std::vector<int64_t> added_rows(std::vector<Example> examples) const;

  /// Frees the KV cache, unless it is too small to matter for training. `pack` calls this.
  void free_sampler_memory() { policy_.sampler.make_room_for_training(); }

  Scores forward(const std::vector<Microbatch>& microbatches,
                 ops::Distribution distribution = {}) const;

  /// Accumulates the loss's gradient, and returns the auxiliary losses' metrics. If it throws, it
  /// calls `drop_last_pass`.
  Metrics forward_backward(std::vector<Microbatch> microbatches, const TokenLoss& loss,
                           ops::Distribution distribution = {});

  /// The number of `forward_backward` calls accumulated in the gradient.
  int64_t passes() const { return passes_; }

  /// Clears the whole gradient, since one pass cannot be subtracted. If that loses earlier passes,
  /// further passes and updates are refused until `zero_grad`.
  void drop_last_pass();

  /// Sums the gradient over the ranks, clips it, updates the weights and clears it.
  UpdateReport optim_step(double lr);
  void zero_grad();
  void set_adamw(const OptimizerOptions& options) { optimizer_.set_adamw(options); }
  void reset_optimizer() { optimizer_.reset(); }

  /// Begins a checkpoint. `progress` is the caller's part of its state.
  std::unique_ptr<Saving> start_saving(const Path& folder, const RunState& progress,
                                       const Saving::AddFiles& add_files = {},
                                       bool may_go_on = false);

  /// Restores a verified checkpoint, which may have been saved under any parallel layout.
  void load(const Checkpoint& checkpoint);

  /// Save and load a second model inside another's checkpoint, in files that begin with `name`.
  void save_beside(CheckpointWriter& writer, const std::string& name);
  void load_beside(const Checkpoint& checkpoint, const std::string& name);

  struct Export {
    Path model;             // with any adapter merged in; empty writes none
    Path adapter;           // likewise
    std::string base_name;  // the base model's name in the adapter's config
    ExportOptions options;
  };

  /// Exports the current weights as Hugging Face folders. The shards are assembled from a
  /// checkpoint: `saved` if the caller has just saved one, otherwise a temporary one.
  void export_to(Export request, const Path& saved = {});

  /// The present weights, on the first rank's host.
  std::shared_ptr<WeightSnapshot> snapshot();

  const TrainerOptions& options() const { return options_; }
  const ModelFolder& source() const { return policy_.folder; }
  const Model& model() const { return *policy_.model; }
  const Mesh& mesh() const { return model().mesh(); }
  int64_t updates() const { return optimizer_.updates(); }

  /// The live weights, for evaluation.
  Policy& policy() { return policy_; }
  const Policy& policy() const { return policy_; }

 private:
  std::vector<Example> with_allowed_sharing(std::vector<Example> examples) const;
  RunState with_own_state(RunState progress) const;
  std::vector<SavedTensor> trained_masters();
  void require_whole_gradient() const;

  TrainerOptions options_;
  Policy policy_;
  Optimizer optimizer_;

  // Since the last update:
  std::optional<GradientReduction> reduction_;  // set while a gradient is being accumulated
  Tensor expert_load_;
  int64_t passes_ = 0;
  bool lost_gradient_ = false;
};

/// One `forward_backward` and one `optim_step`. Returns their metrics, with those that the loss has
/// left in `sums`.
Metrics update_once(Trainer& trainer, std::vector<Microbatch> microbatches, const TokenLoss& loss,
                    const MetricSums& sums, double lr, ops::Distribution distribution = {});

/// As above, with a custom loss's gradient.
Metrics update_once(Trainer& trainer, std::vector<Microbatch> microbatches,
                    const LossGradient& gradient, double lr, ops::Distribution distribution = {});

}  // namespace inphase
