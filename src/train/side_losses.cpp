#include "train/side_losses.h"

namespace inphase {

SideLosses::SideLosses(const Model& model, std::vector<Microbatch>& microbatches)
    : model_(model), step_rows_(microbatches.empty() ? 1 : microbatches.front().batch.step_rows) {
  const Tuning& tuning = model.tuning();
  if (tuning.needs_expert_load()) {
    count_load(microbatches);
  }
  Tensor balance_grads;
  if (tuning.balance_loss_coef > 0) {
    balance_grads = (balance_weights() * tuning.balance_loss_coef / step_rows_).to(at::kFloat);
  }
  if (tuning.indexer_loss_coef > 0) {
    index_loss_ = at::zeros({1}, model.options().dtype(at::kFloat));
  }
  if (tuning.mtp_loss_coef > 0) {
    mtp_loss_ = at::zeros({1}, model.options().dtype(at::kFloat));
  }
  for (Microbatch& microbatch : microbatches) {
    microbatch.mtp_loss = mtp_loss_;
    microbatch.batch.routing.balance_grads = balance_grads;
    microbatch.batch.index_loss = index_loss_;
  }
}

void SideLosses::count_load(const std::vector<Microbatch>& microbatches) {
  load_ = at::zeros({model_.config().layers, 3, model_.routing().experts},
                    model_.options().dtype(at::kDouble));
  for (const Microbatch& microbatch : microbatches) {
    ops::Batch batch = microbatch.batch;
    batch.routing.load = load_;
    model_.forward(batch, nullptr);
  }
  model_.mesh().replicas.all_reduce(load_);
  model_.mesh().pp.all_reduce(load_);
}

Tensor SideLosses::relative_load() const {
  const RouterOptions& routing = model_.routing();
  return load_.select(1, 0) * routing.experts / (step_rows_ * routing.per_token);
}

Tensor SideLosses::balance_weights() const {
  const RouterOptions& routing = model_.routing();
  if (!routing.pooled_balance) {
    return relative_load();
  }
  const Tensor counts = load_.select(1, 2);
  const Tensor layers = (counts.sum(1) > 0).sum().clamp_min(1);  // those with learned routers
  return (counts.sum(0) * routing.experts / (layers.square() * step_rows_)).expand_as(counts);
}

std::map<std::string, double> SideLosses::report() const {
  std::map<std::string, double> metrics;
  if (load_.defined()) {
    metrics["train/balance_loss"] =
        ((balance_weights() * load_.select(1, 1)).sum() / step_rows_).item<double>();
    metrics["train/expert_load_max"] = relative_load().max().item<double>();
  }
  for (const auto& [name, own] :
       {std::pair("train/indexer_loss", index_loss_), std::pair("train/mtp_loss", mtp_loss_)}) {
    if (own.defined()) {
      const Tensor sum = own.clone();
      model_.mesh().world.all_reduce(sum);
      metrics[name] = sum.item<double>();
    }
  }
  return metrics;
}

void update_selection_biases(const Model& model, const Tensor& load) {
  if (const double rate = model.tuning().selection_bias_rate; rate > 0) {
    for (const Moe* moe : model.moe_layers()) {
      moe->router().update_bias(load, rate);
    }
  }
}

}  // namespace inphase
