#include "rl/losses.h"

#include <algorithm>

#include "core/device.h"

namespace inphase {

Tensor loss_weights(std::span<const Example> examples, LossMean mean) {
  int64_t targets = 0;
  for (const Example& example : examples) {
    targets += example.target_count();
  }
  return loss_weights(examples, mean, std::ssize(examples), targets);
}

Tensor loss_weights(std::span<const Example> examples, LossMean mean, int64_t sequences,
                    int64_t targets) {
  std::vector<float> weights;
  for (const Example& example : examples) {
    const int64_t own = example.target_count();
    const int64_t shares =
        std::max<int64_t>(mean == LossMean::kToken ? targets : sequences * own, 1);
    weights.insert(weights.end(), own, static_cast<float>(1 / static_cast<double>(shares)));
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
  return sum_over(mesh.world, own);
}

Tensor SupervisedLoss::operator()(const Tensor& logprobs, const Tensor& entropy,
                                  int64_t first) const {
  const Tensor weights = weights_.narrow(0, first, logprobs.size(0));
  sums_->add("train/entropy_loss", entropy.detach(), weights);
  return sums_->add("train/loss", -logprobs, weights);
}

Tensor ValueLoss::operator()(const Tensor& values, const Tensor& /*entropy*/, int64_t first) const {
  const auto part = [&](const Tensor& all) { return all.narrow(0, first, values.size(0)); };
  const Tensor weights = part(targets_.weights);
  const Tensor old = part(targets_.old_values);
  const Tensor moved = values - old;
  const Tensor plain = (values - part(targets_.returns)).square();
  const Tensor held = (old + moved.clamp(-clip_, clip_) - part(targets_.returns)).square();
  sums_->add("train/value_clipfrac", moved.abs() > clip_, weights);
  return sums_->add("train/value_loss", at::where(held > plain, held, plain), weights);
}

GivenGradient::GivenGradient(const LossGradient& gradient, at::Device device)
    : d_logprobs_(upload(gradient.d_logprobs.to(at::kFloat), device)) {
  if (gradient.d_entropy) {
    d_entropy_ = upload(gradient.d_entropy->to(at::kFloat), device);
  }
}

Tensor GivenGradient::operator()(const Tensor& logprobs, const Tensor& entropy,
                                 int64_t first) const {
  const auto part = [&](const Tensor& all) { return all.narrow(0, first, logprobs.size(0)); };
  Tensor sum = (logprobs * part(d_logprobs_)).sum();
  return depends_on_entropy() ? sum + (entropy * part(d_entropy_)).sum() : sum;
}

}  // namespace inphase
