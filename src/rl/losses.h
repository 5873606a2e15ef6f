#pragma once

#include <map>
#include <string>

#include "train/packing.h"

namespace inphase {

using Metrics = std::map<std::string, double>;

enum class LossMean { kToken, kSequence };

/// Float32 [targets]: each target's weight in a mean over these examples. They are fixed before the
/// step is split into microbatches, after which losses are only ever summed.
Tensor loss_weights(std::span<const Example> examples, LossMean mean);

/// Weighted sums of per-token values, kept on the device until the step is over.
class MetricSums {
 public:
  /// Returns the weighted sum, with its gradient.
  Tensor add(const std::string& name, const Tensor& values, const Tensor& weights);
  /// Over all ranks, of which each must call this.
  Metrics read(const Mesh& mesh = {}) const;

 private:
  std::map<std::string, Tensor> sums_;
};

/// The negative log-probability of the targets.
class SupervisedLoss : public TokenLoss {
 public:
  SupervisedLoss(Tensor weights, MetricSums& sums) : weights_(std::move(weights)), sums_(&sums) {}

  Tensor operator()(const Tensor& logprobs, const Tensor& entropy, int64_t first) const override;
  bool depends_on_entropy() const override { return false; }

 private:
  Tensor weights_;
  MetricSums* sums_;
};

enum class KlEstimator { kK1, kK2, kK3, kLowVariance };

struct PolicyLossOptions {
  double clip_low = 0.2;
  double clip_high = 0.2;
  double kl_coef = 0;
  KlEstimator kl_estimator = KlEstimator::kLowVariance;
  double entropy_coef = 0;
};

/// Each float32 [targets].
struct PolicyTargets {
  Tensor weights;
  Tensor advantages;
  Tensor sampled_logprobs;
  Tensor old_logprobs;        // undefined if the weights have not changed since the rollout
  Tensor reference_logprobs;  // undefined without a KL term
};

/// The clipped policy-gradient loss, with an entropy bonus and a KL penalty.
class PolicyLoss : public TokenLoss {
 public:
  PolicyLoss(PolicyTargets targets, const PolicyLossOptions& options, MetricSums& sums)
      : targets_(std::move(targets)), options_(options), sums_(&sums) {}

  Tensor operator()(const Tensor& logprobs, const Tensor& entropy, int64_t first) const override;
  bool depends_on_entropy() const override { return options_.entropy_coef != 0; }

 private:
  PolicyTargets targets_;
  PolicyLossOptions options_;
  MetricSums* sums_;
};

/// Each reward less the mean of its group, and if asked, over the group's standard deviation.
std::vector<double> group_advantages(const std::vector<double>& rewards, int64_t group_size,
                                     bool divide_by_deviation);

}  // namespace inphase
