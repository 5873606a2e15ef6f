#pragma once

#include "core/options.h"
#include "layers/head.h"
#include "parallel/metrics.h"
#include "rl/sequences.h"

// The losses of DPO, KTO and reward models. Each is a function of whole replies' scores: the sums
// of their log-probabilities, or a reward model's outputs.
namespace inphase {

struct PreferenceOptions {
  enum class Loss { kSigmoid, kIpo, kSimpo, kKto, kBradleyTerry };

  /// Null unless the algorithm learns from preferences.
  static std::optional<PreferenceOptions> read(const Options& options);

  bool has_reference() const { return loss != Loss::kSimpo && loss != Loss::kBradleyTerry; }

  /// How many replies of one preference are trained.
  int64_t replies() const { return loss == Loss::kKto ? 1 : 2; }

  Loss loss{};
  double beta{};
  double label_smoothing{};
  double simpo_gamma{};
  double sft_coef{};
  double desirable_weight{};
  double undesirable_weight{};
  double center_coef{};
};

/// All that the loss needs beside the scores. The tensors are float64, on the host, and have a row
/// for each preference of this rank.
struct PreferenceTargets {
  Tensor lengths;    // [preferences, replies]: their numbers of targets
  Tensor reference;  // the same shape: the reference's scores, or zeros
  Tensor desirable;  // KTO's labels, 0 or 1
  Tensor margins;    // by how much a reward model should prefer the chosen reply
  double kl = 0;     // KTO's baseline

  // Over all ranks:
  double preferences = 0;
  double chosen_targets = 0;
};

/// This rank's part of the loss, as a differentiable scalar. `scores` is shaped like the lengths.
Tensor preference_loss(const Tensor& scores, const PreferenceTargets& targets,
                       const PreferenceOptions& options);

/// This rank's part of each metric, with TRL's names.
Metrics preference_metrics(const Tensor& scores, const PreferenceTargets& targets,
                           const PreferenceOptions& options);

/// Trains on whole replies in a single pass. A microbatch holds whole preferences, so its preview
/// gives their scores, and with them the loss's gradient for each target.
class PreferenceLoss : public TokenLoss {
 public:
  /// `cp` has the ranks that share this one's microbatches.
  PreferenceLoss(const PreferenceTargets& targets, const PreferenceOptions& options,
                 const Sequences& replies, const RankGroup& cp)
      : targets_(targets),
        options_(options),
        replies_(replies),
        cp_(cp),
        scores_(at::zeros_like(targets.lengths)) {}

  bool needs_preview() const override { return true; }
  void preview(const Tensor& values, int64_t first) const override;
  Tensor operator()(const Tensor& values, const Tensor& entropy, int64_t first) const override;
  bool depends_on_entropy() const override { return false; }

  /// After the passes, on the last pipeline stage.
  const Tensor& scores() const { return scores_; }

 private:
  const PreferenceTargets& targets_;
  const PreferenceOptions& options_;
  const Sequences& replies_;
  const RankGroup& cp_;
  Tensor scores_;

  // Of the latest microbatch:
  mutable int64_t first_ = 0;
  mutable Tensor d_values_;
};

}  // namespace inphase
