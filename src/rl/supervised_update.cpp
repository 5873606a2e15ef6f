#include "rl/supervised_update.h"

namespace inphase {

std::vector<Example> as_examples(const std::vector<Row>& rows) {
  std::vector<Example> examples;
  examples.reserve(rows.size());
  for (const Row& row : rows) {
    examples.push_back({row.tokens, row.loss_mask});
  }
  return examples;
}

Tensor target_factors(const std::vector<Row>& rows) {
  std::vector<float> factors;
  for (const Row& row : rows) {
    require(row.weights.empty() || row.weights.size() == row.tokens.size(), "a row has ",
            row.tokens.size(), " tokens, but ", row.weights.size(), " weights");
    for (size_t index = 1; index < row.tokens.size(); ++index) {
      if (row.loss_mask.empty() || row.loss_mask.at(index) != 0) {
        factors.push_back(row.weights.empty() ? 1 : row.weights[index]);
      }
    }
  }
  return at::tensor(at::ArrayRef(factors));
}

SupervisedUpdate::SupervisedUpdate(Trainer& trainer, const std::vector<Row>& rows, LossMean mean,
                                   double lr)
    : trainer_(trainer), lr_(lr), watch_(trainer.model().device()) {
  std::vector<Example> examples = as_examples(rows);
  weights_ = loss_weights(examples, mean) * target_factors(rows);
  microbatches_ = trainer.pack(std::move(examples));
  for (const Row& row : rows) {
    tokens_ += std::ssize(row.tokens);
  }
}

PerTarget SupervisedUpdate::forward() const {
  const Scores scores = trainer_.forward(microbatches_);
  return {{"weights", weights_},
          {"current_log_probs", scores.logprobs.cpu().clone()},
          {"entropy", scores.entropy.cpu().clone()}};
}

Metrics SupervisedUpdate::update_policy(const std::optional<LossGradient>& custom) {
  MetricSums sums;
  const SupervisedLoss loss(upload(weights_, trainer_.model().device()), sums);
  Metrics metrics = custom ? update_once(trainer_, microbatches_, *custom, lr_)
                           : update_once(trainer_, microbatches_, loss, sums, lr_);
  const double seconds = watch_.lap();
  metrics["perf/actor_train_time"] = seconds;
  metrics["perf/actor_train_tok_per_s"] = static_cast<double>(tokens_) / seconds;
  return metrics;
}

}  // namespace inphase
