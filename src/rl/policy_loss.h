#pragma once

#include "rl/algorithm.h"
#include "rl/corrections.h"
#include "rl/kl.h"
#include "rl/losses.h"

namespace inphase {

struct PolicyLossOptions {
  static PolicyLossOptions read(const Options& options);

  const Algorithm* algorithm = nullptr;
  bool reinforces{};          // the plain REINFORCE loss, in place of the algorithm's
  int64_t centering_top_k{};  // 0 without score centering
  Clipping clipping;
  double kl_coef{};
  KlEstimator kl_estimator{};
  bool unbiased_kl{};
  double entropy_coef{};
  bool old_is_sampled{};  // the sampler's log-probabilities serve as the old ones
  CorrectionOptions correction;
  std::optional<double> opsm_delta;

  /// Whether a token's loss depends on the present log-probabilities of its whole sequence.
  bool looks_at_sequences() const { return algorithm->has_sequence_ratio || opsm_delta; }

  /// Whether the old log-probabilities must be known before the first update's own forward pass.
  bool corrects_beforehand() const {
    return correction.is_on() && (!correction.is_local() || algorithm->has_sequence_ratio);
  }
};

/// The per-target inputs of one update's loss, each float64 [targets] on the host.
struct PolicyTargets {
  Tensor weights;
  Tensor advantages;
  Tensor sampled_logprobs;    // undefined if they are not known
  Tensor old_logprobs;        // undefined if the weights have not changed in this step
  Tensor current_logprobs;    // only for sequence-level losses, and only with old_logprobs
  Tensor reference_logprobs;  // undefined without a reference
};

/// The policy-gradient loss with its corrections, an entropy bonus and a KL penalty. Sequence-level
/// terms are precomputed, so any contiguous range of targets can be evaluated alone.
class PolicyLoss : public TokenLoss {
 public:
  PolicyLoss(const PolicyTargets& targets, const Sequences& sequences,
             const PolicyLossOptions& options, at::Device device, MetricSums& sums);

  Tensor operator()(const Tensor& logprobs, const Tensor& entropy, int64_t first) const override;
  bool depends_on_entropy() const override { return options_.entropy_coef != 0; }

 private:
  PolicyLossOptions options_;
  MetricSums* sums_;

  // Float32 [targets] on the device, or undefined where they do not apply.
  PolicyTargets targets_;
  Correction correction_;
  Tensor opsm_kept_;
  Tensor sequence_log_ratios_;
  Tensor sequence_grads_;  // the gradient of the weighted policy term through those ratios
};

}  // namespace inphase
