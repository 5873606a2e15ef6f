#include "train/trained_adapter.h"

#include <cmath>

#include "ops/gemm.h"

namespace inphase {

class TrainedAdapter::Runs : public RowAdapters {
 public:
  explicit Runs(std::vector<Run> runs) : runs_(std::move(runs)) {}

  Tensor add_to(const Tensor& out, size_t site, const Tensor& x, int64_t first_row) const override {
    return update(out, site, first_row, [&](TrainedAdapter& adapter, const auto& own) {
      const auto& [down, up] = adapter.factors_[site];
      const ops::Numerics numerics = adapter.model_.numerics();
      return ops::project(ops::project(own(x), down, {}, numerics), up, own(out), numerics);
    });
  }

  Tensor backward(const Tensor& d_x, size_t site, const Tensor& x, const Tensor& d_out,
                  int64_t first_row) const override {
    return update(d_x, site, first_row, [&](TrainedAdapter& adapter, const auto& own) {
      const auto& [down, up] = adapter.factors_[site];
      const Tensor low = ops::project(own(x), down, {}, adapter.model_.numerics());
      const Tensor d_low = ops::project_back(own(d_out), up);
      const SiteFactors grads = {at::zeros_like(down, at::kFloat), at::zeros_like(up, at::kFloat)};
      ops::accumulate_weight_grad(grads.up, own(d_out), low);
      ops::accumulate_weight_grad(grads.down, d_low, own(x));
      if (!adapter.grad_.defined()) {
        adapter.grad_ = at::zeros_like(adapter.state_.values);
      }
      adapter.state_.layout->add_gradient(grads, site, adapter.grad_);
      return ops::project_back(d_low, down, own(d_x));
    });
  }

 private:
  /// Replaces each run's rows of `values` by what `compute` makes of its adapter and of a function
  /// that picks those rows.
  template <typename Compute>
  Tensor update(const Tensor& values, size_t site, int64_t first_row, Compute compute) const {
    for (const Run& run : runs_) {
      const Range rows = run.rows.meet({first_row, values.size(0)});
      if (rows.size == 0 || run.adapter->state_.layout->width(site) == 0) {
        continue;
      }
      const auto own = [&](const Tensor& all) {
        return all.narrow(0, rows.begin - first_row, rows.size);
      };
      Tensor result = compute(*run.adapter, own);
      if (rows.size == values.size(0)) {
        return result;
      }
      own(values).copy_(result);
    }
    return values;
  }

  std::vector<Run> runs_;
};

std::shared_ptr<const RowAdapters> TrainedAdapter::for_runs(std::vector<Run> runs) {
  for (const Run& run : runs) {
    run.adapter->wake();
  }
  return std::make_shared<Runs>(std::move(runs));
}

TrainedAdapter::TrainedAdapter(const Model& model, AdapterState state)
    : model_(model), state_(std::move(state)) {
  require(&state_.layout->sites() == model.lora().sites.get(),
          "the adapter was made for another model");
  state_.values = state_.values.clone();
  for (Tensor* moment : {&state_.moments.mean, &state_.moments.square}) {
    *moment = moment->defined() ? moment->clone() : at::zeros_like(state_.values);
  }
}

void TrainedAdapter::move_to(at::Device device) {
  for (Tensor* flat : {&state_.values, &state_.moments.mean, &state_.moments.square, &grad_}) {
    if (flat->defined()) {
      *flat = flat->to(device);
    }
  }
}

void TrainedAdapter::park() {
  factors_.clear();
  move_to(at::kCPU);
}

void TrainedAdapter::wake() {
  if (!is_parked()) {
    return;
  }
  move_to(model_.device());
  const AdapterLayout& layout = *state_.layout;
  std::vector<SiteFactors> factors;
  for (size_t index = 0; index < layout.sites().size(); ++index) {
    const AdapterSite& site = layout.sites()[index];
    factors.push_back({at::zeros({layout.width(index), site.inputs}, model_.options()),
                       at::zeros({site.outputs, layout.width(index)}, model_.options())});
    layout.unpack(state_.values, index, factors.back());
  }
  factors_ = std::move(factors);
}

UpdateReport TrainedAdapter::update(double lr, const OptimizerOptions& options) {
  require(grad_.defined(), "there is no gradient to step on; call forward_backward first");
  wake();
  const Tensor grad = std::exchange(grad_, {});
  const auto norm = at::linalg_vector_norm(grad, 2, {}, false, at::kDouble).item<double>();
  if (!std::isfinite(norm)) {
    return {.grad_norm = norm, .applied = false};
  }
  ops::adamw_update({state_.values}, state_.moments, grad,
                    adamw_step(options, lr, ++state_.updates, options.clipping_scale(norm)));
  for (size_t site = 0; site < factors_.size(); ++site) {
    state_.layout->unpack(state_.values, site, factors_[site]);
  }
  return {.grad_norm = norm, .applied = true};
}

AdapterState TrainedAdapter::snapshot() const {
  return {state_.layout,
          state_.values.to(model_.options().dtype(), /*non_blocking=*/false, /*copy=*/true)};
}

AdapterState TrainedAdapter::state(bool with_moments) const {
  const auto copy = [](const Tensor& flat) {
    return flat.to(at::kCPU, at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  };
  AdapterState state = {state_.layout, copy(state_.values)};
  if (with_moments) {
    state.moments = {copy(state_.moments.mean), copy(state_.moments.square)};
    state.updates = state_.updates;
  }
  return state;
}

}  // namespace inphase
