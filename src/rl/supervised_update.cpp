#include "rl/supervised_update.h"

namespace inphase {
namespace {

void require_fitting_weights(const Row& row) {
  require(row.weights.empty() || row.weights.size() == row.tokens.size(), "a row has ",
          row.tokens.size(), " tokens, but ", row.weights.size(), " weights");
}

/// Checks this replica's rows, and shares their sizes.
Deal deal_rows(const Trainer& trainer, const Held<Row>& rows, int64_t count) {
  const Mesh& mesh = trainer.mesh();
  std::vector<int64_t> inputs(count);
  std::vector<int64_t> targets(count);
  mesh.together([&] {
    for (const auto& [place, row] : rows) {
      require_fitting_weights(row);
      const Example example = as_example(row);
      inputs[place] = trainer.added_rows({example}).front();
      targets[place] = example.target_count();
    }
  });
  mesh.replicas.fill_in(inputs);
  mesh.replicas.fill_in(targets);
  return {mesh, inputs, targets};
}

}  // namespace

Example as_example(const Row& row) {
  return {.tokens = row.tokens, .loss_mask = row.loss_mask, .images = row.images};
}

std::vector<Example> as_examples(const std::vector<Row>& rows) {
  std::vector<Example> examples;
  examples.reserve(rows.size());
  for (const Row& row : rows) {
    examples.push_back(as_example(row));
  }
  return examples;
}

Tensor target_factors(const std::vector<Row>& rows) {
  std::vector<float> factors;
  for (const Row& row : rows) {
    require_fitting_weights(row);
    for (size_t index = 1; index < row.tokens.size(); ++index) {
      if (row.loss_mask.empty() || row.loss_mask.at(index) != 0) {
        factors.push_back(row.weights.empty() ? 1 : row.weights[index]);
      }
    }
  }
  return at::tensor(at::ArrayRef(factors));
}

SupervisedUpdate::SupervisedUpdate(Trainer& trainer, Held<Row> rows, int64_t count, LossMean mean,
                                   double lr)
    : trainer_(trainer),
      lr_(lr),
      watch_(trainer.model().device()),
      deal_(deal_rows(trainer, rows, count)) {
  const Mesh& mesh = trainer.mesh();
  const auto owners = [&](int64_t place) { return deal_.owners(place); };
  const Tensor tokens = at::zeros({1}, at::kLong);
  for (auto& [place, row] : deliver(mesh.replicas, std::move(rows), owners)) {
    *tokens.data_ptr<int64_t>() += std::ssize(row.tokens);
    rows_.push_back(std::move(row));
  }
  mesh.dp.sum_on_host(tokens);
  tokens_ = tokens.item<int64_t>();
  std::vector<Example> examples = as_examples(rows_);
  weights_ = loss_weights(examples, mean, count, deal_.targets()) * target_factors(rows_);
  microbatches_ = trainer.pack_own(std::move(examples));
}

std::vector<Row> SupervisedUpdate::rows() const {
  Held<Row> own;
  for (int64_t index = 0; trainer_.mesh().cp.is_first() && index < std::ssize(rows_); ++index) {
    own[deal_.own().begin + index] = rows_[index];
  }
  return gather_on_first_rank(trainer_.mesh(), std::move(own));
}

PerTarget SupervisedUpdate::forward() const {
  const Scores scores = trainer_.forward(microbatches_);
  return {{"weights", deal_.gather(weights_)},
          {"current_log_probs", deal_.gather(scores.logprobs.cpu())},
          {"entropy", deal_.gather(scores.entropy.cpu())}};
}

Metrics SupervisedUpdate::update_policy(const std::optional<LossGradient>& custom) {
  MetricSums sums;
  const SupervisedLoss loss(upload(weights_, trainer_.model().device()), sums);
  Metrics metrics = custom ? update_once(trainer_, microbatches_, deal_.scatter(*custom), lr_)
                           : update_once(trainer_, microbatches_, loss, sums, lr_);
  const double seconds = watch_.lap();
  metrics["perf/actor_train_time"] = seconds;
  metrics["perf/actor_train_tok_per_s"] = static_cast<double>(tokens_) / seconds;
  return metrics;
}

}  // namespace inphase
