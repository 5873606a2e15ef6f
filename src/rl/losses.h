#pragma once

#include "rl/group.h"
#include "train/packing.h"

namespace inphase {

enum class LossMean { kToken, kSequence };

/// Float32 [targets]: each target's weight in a mean over these examples. They are fixed before the
/// step is split into microbatches, after which losses are only ever summed.
Tensor loss_weights(std::span<const Example> examples, LossMean mean);

/// The same for some examples of a step, which has so many `sequences` and `targets` in all.
Tensor loss_weights(std::span<const Example> examples, LossMean mean, int64_t sequences,
                    int64_t targets);

/// Weighted sums of per-token values, kept on the device until the step is over.
class MetricSums {
 public:
  /// Returns the weighted sum, with its gradient.
  Tensor add(const std::string& name, const Tensor& values, const Tensor& weights);
  /// Sums over all ranks, so every rank must call it.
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

/// PPO's clipped value loss: the larger of the squared errors of the value and of the value clipped
/// around its old one. Each tensor is float32 [targets].
class ValueLoss : public TokenLoss {
 public:
  struct Targets {
    Tensor weights;
    Tensor returns;
    Tensor old_values;
  };

  ValueLoss(Targets targets, double clip, MetricSums& sums)
      : targets_(std::move(targets)), clip_(clip), sums_(&sums) {}

  Tensor operator()(const Tensor& values, const Tensor& entropy, int64_t first) const override;
  bool depends_on_entropy() const override { return false; }

 private:
  Targets targets_;
  double clip_;
  MetricSums* sums_;
};

/// A user's loss, which sees a whole batch at once, and so is differentiated before the backward
/// pass. The tensors are [targets], on the host.
struct LossGradient {
  Tensor d_logprobs;
  std::optional<Tensor> d_entropy;
  Metrics metrics;
};

/// A surrogate loss that feeds a `LossGradient` into the backward pass.
class GivenGradient : public TokenLoss {
 public:
  GivenGradient(const LossGradient& gradient, at::Device device);

  Tensor operator()(const Tensor& logprobs, const Tensor& entropy, int64_t first) const override;
  bool depends_on_entropy() const override { return d_entropy_.defined(); }

 private:
  Tensor d_logprobs_;
  Tensor d_entropy_;
};

}  // namespace inphase
