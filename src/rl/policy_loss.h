#pragma once

#include "rl/corrections.h"
#include "rl/kl.h"
#include "rl/losses.h"

namespace inphase {

struct PolicyLossOptions {
  enum class Kind {
    kTokenRatio,     // PPO's clipped objective
    kSequenceRatio,  // GSPO: the same, with a sequence's geometric mean of its ratios
    kClippedWeight,  // CISPO: the clipped ratio weighs the log-probability, so no token is dropped
  };

  Kind kind = Kind::kTokenRatio;
  double clip_low = 0.2;
  double clip_high = 0.2;
  std::optional<double> dual_clip;
  double kl_coef = 0;
  KlEstimator kl_estimator = KlEstimator::kLowVariance;
  bool unbiased_kl = false;
  double entropy_coef = 0;
  bool old_is_sampled = false;  // ratios are to the sampler's log-probabilities
  CorrectionOptions correction;
  std::optional<double> opsm_delta;

  /// Whether a token's loss depends on the present log-probabilities of its whole sequence.
  bool looks_at_sequences() const { return kind == Kind::kSequenceRatio || opsm_delta; }

  /// Whether the old log-probabilities must be known before the first update's own forward pass.
  bool corrects_beforehand() const {
    return correction.is_on() && (!correction.is_local() || kind == Kind::kSequenceRatio);
  }
};

/// One update's, each float64 [targets] on the host.
struct PolicyTargets {
  Tensor weights;
  Tensor advantages;
  Tensor sampled_logprobs;    // undefined if they are not known
  Tensor old_logprobs;        // undefined if the weights have not changed in this step
  Tensor current_logprobs;    // only for a loss that looks at sequences, and only with old ones
  Tensor reference_logprobs;  // undefined without a reference
};

/// The policy-gradient loss with its corrections, an entropy bonus and a KL penalty. Whatever
/// depends on whole sequences is worked out first, so that any run of targets can be summed alone.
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
  Tensor sequence_slopes_;  // the gradient of the weighted policy term through those ratios
};

}  // namespace inphase
