#include "rl/losses.h"

#include <algorithm>
#include <cmath>

namespace inphase {
namespace {

// Differences of log-probabilities are bounded before any exponential. Bounding its result instead
// would leave an infinity in the backward pass.
constexpr double kMaxExponent = 20;

Tensor estimate_kl(const Tensor& logprobs, const Tensor& reference, KlEstimator estimator) {
  Tensor gap = logprobs - reference;
  if (estimator == KlEstimator::kK1) {
    return gap;
  }
  if (estimator == KlEstimator::kK2) {
    return gap.square() / 2;
  }
  const Tensor bounded = gap.clamp_min(-kMaxExponent);
  const Tensor k3 = at::expm1(-bounded) + bounded;
  return estimator == KlEstimator::kK3 ? k3 : k3.clamp(-10, 10);
}

}  // namespace

Tensor loss_weights(std::span<const Example> examples, LossMean mean) {
  std::vector<float> weights;
  for (const Example& example : examples) {
    const int64_t targets = example.target_count();
    const auto shares = static_cast<double>(std::ssize(examples) * std::max<int64_t>(targets, 1));
    weights.insert(weights.end(), targets, static_cast<float>(1 / shares));
  }
  if (mean == LossMean::kToken) {
    std::ranges::fill(weights, static_cast<float>(1 / static_cast<double>(weights.size())));
  }
  return at::tensor(weights);
}

Tensor MetricSums::add(const std::string& name, const Tensor& values, const Tensor& weights) {
  Tensor sum = (values * weights).sum();
  Tensor& total = sums_[name];
  total = total.defined() ? total + sum.detach() : sum.detach();
  return sum;
}

Metrics MetricSums::read(const Mesh& mesh) const {
  Metrics own;
  for (const auto& [name, sum] : sums_) {
    // All ranks of TP compute the same loss.
    own[name] = mesh.tp.is_first() ? sum.item<double>() : 0;
  }
  Metrics metrics;
  for (const Json& message : mesh.world.share(own)) {
    for (const auto& [name, value] : message.items()) {
      metrics[name] += value.get<double>();
    }
  }
  return metrics;
}

Tensor SupervisedLoss::operator()(const Tensor& logprobs, const Tensor& /*entropy*/,
                                  int64_t first) const {
  return sums_->add("train/loss", -logprobs, weights_.narrow(0, first, logprobs.size(0)));
}

Tensor PolicyLoss::operator()(const Tensor& logprobs, const Tensor& entropy, int64_t first) const {
  const auto part = [&](const Tensor& all) { return all.narrow(0, first, logprobs.size(0)); };
  const Tensor weights = part(targets_.weights);
  const auto report = [&](const char* name, const Tensor& values) {
    sums_->add(name, values.detach(), weights);
  };

  const Tensor advantages = part(targets_.advantages);
  const Tensor old =
      targets_.old_logprobs.defined() ? part(targets_.old_logprobs) : logprobs.detach();
  const Tensor ratio = (logprobs - old).clamp(-kMaxExponent, kMaxExponent).exp();
  const Tensor plain = -advantages * ratio;
  const Tensor clipped = -advantages * ratio.clamp(1 - options_.clip_low, 1 + options_.clip_high);
  const Tensor is_clipped = clipped > plain;
  Tensor loss = at::where(is_clipped, clipped, plain);
  report("train/pg_loss", loss);
  report("train/pg_clipfrac", is_clipped);
  report("train/ppo_kl", old - logprobs);
  report("train/entropy_loss", entropy);
  report("train/train_rollout_logprob_abs_diff", (old - part(targets_.sampled_logprobs)).abs());
  report("rollout/log_probs", old);

  if (options_.entropy_coef != 0) {
    loss = loss - options_.entropy_coef * entropy;
  }
  if (targets_.reference_logprobs.defined()) {
    const Tensor reference = part(targets_.reference_logprobs);
    const Tensor kl = estimate_kl(logprobs, reference, options_.kl_estimator);
    loss = loss + options_.kl_coef * kl;
    report("train/kl_loss", kl);
    report("rollout/ref_log_probs", reference);
  }
  return sums_->add("train/loss", loss, weights);
}

std::vector<double> group_advantages(const std::vector<double>& rewards, int64_t group_size,
                                     bool divide_by_deviation) {
  std::vector<double> advantages;
  const auto size = static_cast<double>(group_size);
  for (size_t first = 0; first < rewards.size(); first += group_size) {
    const auto group = std::span(rewards).subspan(first, group_size);
    // Summing differences makes the mean of equal rewards exactly that reward.
    double excess = 0;
    for (const double reward : group) {
      excess += reward - group.front();
    }
    const double mean = group.front() + excess / size;
    double squares = 0;
    for (const double reward : group) {
      squares += (reward - mean) * (reward - mean);
    }
    const bool divide = divide_by_deviation && group_size > 1;
    const double scale = divide ? std::sqrt(squares / (size - 1)) + 1e-6 : 1;
    for (const double reward : group) {
      advantages.push_back((reward - mean) / scale);
    }
  }
  return advantages;
}

}  // namespace inphase
