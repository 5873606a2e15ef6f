#include "layers/router.h"

#include "core/autograd.h"
#include "ops/cpu/ops.h"
#include "ops/gemm.h"
#include "ops/skinny_gemm.h"

namespace inphase {
namespace {

using Scoring = RouterOptions::Scoring;

/// The indices of the `count` largest values along the last dimension.
Tensor best(const Tensor& values, int64_t count) {
  return values.argsort(/*stable=*/true, -1, /*descending=*/true).narrow(-1, 0, count);
}

Tensor normalised(const Tensor& values) {
  return values / (values.sum(1, /*keepdim=*/true) + 1e-20);
}

/// The same, but with a sum whose order does not depend on the number of rows.
Tensor normalised_in_order(const Tensor& values) {
  Tensor sum = at::full({values.size(0), 1}, 1e-20, values.options());
  for (const Tensor& column : values.split(1, 1)) {
    sum = sum + column;
  }
  return values / sum;
}

Parameter* add_steering(const LayerContext& context, const Section& section, Init init,
                        int64_t id_limit = 0) {
  ParameterSpec spec = ParameterSpec::of(section, init);
  spec.fixed = spec.steers_router = spec.stays_float = true;
  spec.id_limit = id_limit;
  return &context.parameters.add(std::move(spec));
}

}  // namespace

Router::Router(const LayerContext& context, const std::string& moe_name, int64_t layer,
               const RouterOptions& options)
    : options_(options),
      layer_(layer),
      numerics_(context.numerics),
      weight_(&context.parameters.add(moe_name + options.name + ".weight",
                                      {options.experts, context.hidden_width}, Init::kNormal,
                                      Split::summed_copy())) {
  const std::string name = moe_name + options.name;
  if (options.logit_bias) {
    logit_bias_ = &context.parameters.add(name + ".bias", {options.experts}, Init::kZeros,
                                          Split::summed_copy());
  }
  if (options.hashed_vocabulary > 0) {
    table_ =
        add_steering(context, {name + ".tid2eid", {options.hashed_vocabulary, options.per_token}},
                     Init::kExpertIds, options.experts);
  } else if (options.selection_bias) {
    bias_ = add_steering(context, {moe_name + options.selection_bias_name, {options.experts}},
                         Init::kZeros);
  }
}

Tensor Router::logits(const Tensor& x) const {
  Tensor logits = ops::project_wide(x, weight_->value(), numerics_);
  if (at::GradMode::is_enabled()) {
    record_backward("Router", {x}, {logits}, [this, x](const Tensors& grads) {
      const Tensor d_logits = grads[0].to(x.scalar_type()).contiguous();
      if (!weight_->is_frozen()) {
        ops::accumulate_weight_grad(weight_->grad(), d_logits, x);
      }
      return Tensors{ops::project_back(d_logits, weight_->value())};
    });
  }
  return logit_bias_ == nullptr ? logits : logits + logit_bias_->tracked();
}

Tensor Router::score(const Tensor& logits) const {
  if (options_.scoring == Scoring::kSoftmax) {
    return logits.softmax(1);
  }
  if (options_.scoring == Scoring::kSigmoid) {
    const bool is_exact_cpu = numerics_ == ops::Numerics::kExact && ops::cpu::takes(logits);
    return is_exact_cpu ? ops::cpu::sigmoid(logits) : logits.sigmoid();
  }
  // The square root's derivative is infinite at zero, which would turn a zero gradient into NaN.
  return at::softplus(logits).clamp_min(1e-36).sqrt();
}

Tensor Router::choose(const Tensor& scores, const ops::Batch& batch) const {
  if (table_ != nullptr) {
    return table_->value().index_select(0, batch.tokens).to(at::kLong);
  }
  Tensor merit = bias_ == nullptr ? scores.detach() : scores.detach() + bias_->value();
  if (options_.kept_groups < options_.groups) {
    const Tensor by_group = merit.unflatten(1, {options_.groups, -1});
    const Tensor group_merit = std::get<0>(by_group.topk(2)).sum(2);
    const Tensor dropped = at::ones_like(group_merit, at::kBool)
                               .scatter_(1, best(group_merit, options_.kept_groups), false);
    merit = by_group.masked_fill(dropped.unsqueeze(2), -INFINITY).flatten(1);
  }
  Tensor choices = best(merit, options_.per_token);
  if (!batch.routing.given.defined()) {
    return choices;
  }
  const Tensor given = batch.routing.given.select(1, layer_);
  return at::where(given >= 0, given, choices);
}

Tensor Router::weigh(const Tensor& logits, const Tensor& scores, const Tensor& choices) const {
  Tensor weights;
  if (!options_.normalise) {
    weights = scores.gather(1, choices);
  } else if (options_.scoring == Scoring::kSoftmax) {
    weights = logits.gather(1, choices).softmax(1);  // batch-invariant, unlike ATen's sum
  } else if (numerics_ == ops::Numerics::kExact) {
    weights = normalised_in_order(scores.gather(1, choices));
  } else {
    weights = normalised(scores.gather(1, choices));
  }
  return options_.scale == 1 ? weights : weights * options_.scale;
}

Tensor Router::balanced_probabilities(const Tensor& logits, const Tensor& scores) const {
  return options_.pooled_balance ? logits.softmax(1) : normalised(scores);
}

void Router::add_load(const Tensor& probabilities, const Tensor& choices,
                      const ops::Batch& batch) const {
  const auto marked = [&](const Tensor& experts) {
    return at::zeros_like(probabilities).scatter_(1, experts, 1);
  };
  const Tensor by_row = at::stack(
      {marked(choices), probabilities, marked(best(probabilities, options_.per_token))}, 1);
  batch.routing.load[layer_].add_(
      (by_row * batch.row_counts.view({-1, 1, 1})).sum(0, /*keepdim=*/false, at::kDouble));
}

Tensor Router::attach_balance_loss(const Tensor& weights, const Tensor& probabilities,
                                   const ops::Batch& batch) const {
  const Tensor balance_grads = batch.routing.balance_grads[layer_] / weight_->mesh().tp.size();
  Tensor alias = weights.detach();
  record_backward("BalanceLoss", {weights, probabilities}, {alias},
                  [balance_grads, counts = batch.row_counts](const Tensors& grads) {
                    return Tensors{grads[0], at::outer(counts, balance_grads)};
                  });
  return alias;
}

Routes Router::route(const Tensor& logits, const ops::Batch& batch) const {
  if constexpr (kCudaBuilt) {
    const bool is_plain_top_k =
        options_.scoring == (bias_ == nullptr ? Scoring::kSoftmax : Scoring::kSigmoid) &&
        table_ == nullptr && options_.kept_groups == options_.groups;
    if (batch.is_decode_step() && is_plain_top_k &&
        ops::cuda::has_top_k_kernel(logits, options_.per_token, numerics_)) {
      const auto [choices, weights] =
          ops::cuda::route_top_k(logits, options_.per_token, options_.normalise, options_.scale,
                                 bias_ == nullptr ? Tensor() : bias_->value());
      return {choices, weights};
    }
  }
  const Tensor scores = score(logits);
  Routes routes = {.choices = choose(scores, batch)};
  routes.weights = weigh(logits, scores, routes.choices);

  const ops::Routing& routing = batch.routing;
  if (table_ == nullptr && routing.load.defined()) {
    add_load(balanced_probabilities(logits, scores), routes.choices, batch);
  }
  if (table_ == nullptr && routing.balance_grads.defined() && at::GradMode::is_enabled()) {
    routes.weights =
        attach_balance_loss(routes.weights, balanced_probabilities(logits, scores), batch);
  }
  return routes;
}

Routes Router::forward(const Tensor& x, const ops::Batch& batch) const {
  Routes routes = route(logits(x), batch);
  if (batch.routing.chosen.defined()) {
    batch.routing.chosen.select(1, layer_).copy_(routes.choices);
  }
  return routes;
}

void Router::update_bias(const Tensor& load, double rate) const {
  if (bias_ != nullptr) {
    const Tensor counts = load[layer_][0];
    bias_->value().add_((counts.sum() - counts * options_.experts).sign().to(at::kFloat), rate);
  }
}

}  // namespace inphase
