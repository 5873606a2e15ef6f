#include "train/optimizer.h"

#include <cmath>
#include <numbers>

#include "core/random.h"

namespace inphase {
namespace {

Tensor make_moment(const Parameter& parameter, at::ScalarType dtype, bool on_host) {
  const Tensor& owned = parameter.owned().value;
  if (on_host) {
    return zeros_on_host(owned.sizes(), dtype, owned.device());
  }
  return at::zeros_like(owned, parameter.spec().is_matrix() ? dtype : at::kFloat);
}

/// In pieces, since putting the masters together takes several copies of them.
void sgd_update(const ops::MasterWeights& weights, const Tensor& grad, double rate, double decay) {
  constexpr int64_t kPieceElements = int64_t{1} << 24;
  const int64_t rows = ceil_div(kPieceElements * grad.size(0), std::max<int64_t>(grad.numel(), 1));
  for (int64_t first = 0; first < grad.size(0); first += rows) {
    const auto piece = [&](const Tensor& whole) {
      return whole.defined() ? whole.slice(0, first, first + rows) : whole;
    };
    const ops::MasterWeights part = {piece(weights.value), piece(weights.low_bits)};
    const Tensor master = part.read();
    part.write(master.add_(master, -decay).add_(piece(grad), -rate));
  }
}

}  // namespace

kernels::AdamWStep adamw_step(const OptimizerOptions& options, double lr, int64_t update,
                              double grad_scale) {
  // Bias correction uses the betas rounded to float32, as the update does.
  const auto beta1 = static_cast<float>(options.beta1);
  const auto beta2 = static_cast<float>(options.beta2);
  const auto correction = [&](double beta) {
    return static_cast<float>(1 / (1 - std::pow(beta, update)));
  };
  return {
      .lr = static_cast<float>(lr),
      .beta1 = beta1,
      .beta2 = beta2,
      .eps = static_cast<float>(options.eps),
      .weight_decay = static_cast<float>(options.weight_decay),
      .mean_correction = correction(beta1),
      .square_correction = correction(beta2),
      .grad_scale = static_cast<float>(grad_scale),
  };
}

Optimizer::Optimizer(Parameters& parameters, const OptimizerOptions& options,
                     MatrixCount matrices_in)
    : options_(options),
      mesh_(parameters.mesh()),
      device_(parameters.options().device()),
      visiting_(parameters.visiting_state()),
      muon_(options.muon, std::move(matrices_in)) {
  const Unit all = trained(parameters.all());
  const Unit offloaded = smallest_matrices(all, options.on_host.optimizer);
  // The low bits leave first, so that the moments that stay have their room.
  std::ranges::for_each(offloaded, &Parameter::move_low_bits_to_host);
  for (Parameter* parameter : all) {
    const bool on_host = std::ranges::count(offloaded, parameter) > 0;
    const auto moment = [&] { return make_moment(*parameter, options.moment_dtype, on_host); };
    Entry& entry = entries_.emplace_back(Entry{parameter});
    if (options.kind == OptimizerOptions::Kind::kMuon && is_hidden_matrix(parameter->spec())) {
      entry.moments.mean = moment();
      entry.by_muon = true;
      muon_.add(*parameter, entry.moments.mean);
    } else if (options.kind != OptimizerOptions::Kind::kSgd) {
      entry.moments = {moment(), moment()};
      if (on_host && options.fetches_ahead && may_visit(*parameter)) {
        add_visitor(entry);
      }
    }
  }
}

void Optimizer::add_visitor(Entry& entry) {
  std::vector<Tensor*> tensors = {&entry.moments.mean, &entry.moments.square};
  if (Tensor& low_bits = entry.parameter->low_bits(); low_bits.defined()) {
    tensors.push_back(&low_bits);
  }
  entry.visitor = visiting_.add(tensors, device_);
}

double Optimizer::gradient_norm() {
  Tensors grads;
  Tensors norms;
  for (const Entry& entry : entries_) {
    if (entry.parameter->has_grad_on_host()) {
      norms.push_back(entry.parameter->grad_norms());
      continue;
    }
    for (size_t index = 0; index < entry.parameter->spec().sections.size(); ++index) {
      add_counted_grads({entry.parameter, index}, grads);
    }
  }
  norms.push_back(norms_of(std::move(grads), device_));
  const Tensor squares = at::cat(norms).to(at::kDouble).square().sum().unsqueeze(0);
  mesh_.world.all_reduce(squares);
  return std::sqrt(squares.item<double>());
}

void Optimizer::apply(const Entry& entry, double lr, double grad_scale,
                      StreamedAdamW& streamed) const {
  Parameter& parameter = *entry.parameter;
  const Section& section = parameter.spec().sections.front();
  const bool decays = section.shape.size() > 1 && !section.holds_biases();
  const double weight_decay = decays ? options_.weight_decay : 0;
  if (options_.kind == OptimizerOptions::Kind::kSgd) {
    sgd_update(parameter.owned(), parameter.owned_grad(), lr * grad_scale, lr * weight_decay);
    parameter.release_grad();
    return;
  }
  kernels::AdamWStep step = adamw_step(options_, lr, updates_, grad_scale);
  step.weight_decay = static_cast<float>(weight_decay);
  step.rounding_seed = RandomKey(options_.seed).with(section.name).with(updates_).bits();
  const Parameter::HostGrad* on_host = parameter.grad_on_host();
  const Tensor& grad = on_host != nullptr ? on_host->values : parameter.owned_grad();
  if (entry.visitor) {
    visiting_.before_updating(*entry.visitor);
  }
  if (grad.device() != device_ || entry.moments.mean.device() != device_) {
    streamed.add(parameter.owned(), entry.moments, grad, step);
    return;
  }
  ops::adamw_update(parameter.owned(), entry.moments, grad, step);
  if (entry.visitor) {
    visiting_.after_updating(*entry.visitor);
  }
}

UpdateReport Optimizer::update(double lr) {
  const double norm = gradient_norm();
  const bool finite = std::isfinite(norm);
  if (finite) {
    ++updates_;
    visiting_.begin_update();
    const double scale = options_.clipping_scale(norm);
    for (const Entry& entry : entries_) {
      if (entry.by_muon) {  // whose temporaries need the room
        entry.parameter->send_back_grad();
      }
    }
    muon_.update(lr, options_.weight_decay, scale);
    StreamedAdamW streamed;
    for (const Entry& entry : entries_) {
      if (!entry.by_muon) {
        apply(entry, lr, scale, streamed);
      }
    }
    streamed.run();
    visiting_.end_update();
    for (const Entry& entry : entries_) {
      entry.parameter->publish();
    }
  }
  discard_gradients();
  return {.grad_norm = norm, .applied = finite};
}

void Optimizer::set_adamw(const OptimizerOptions& options) {
  options_.beta1 = options.beta1;
  options_.beta2 = options.beta2;
  options_.eps = options.eps;
  options_.weight_decay = options.weight_decay;
  options_.clip_grad = options.clip_grad;
}

void Optimizer::reset() {
  visiting_.leave();
  for (const Entry& entry : entries_) {
    for (const Tensor& moment : {entry.moments.mean, entry.moments.square}) {
      if (moment.defined()) {
        moment.zero_();
      }
    }
  }
  updates_ = 0;
}

void Optimizer::discard_gradients() {
  for (const Entry& entry : entries_) {
    entry.parameter->release_grad();
  }
}

std::vector<SavedTensor> Optimizer::state() const {
  std::vector<SavedTensor> state;
  for (const auto& [parameter, moments, by_muon, visitor] : entries_) {
    const std::vector<Section>& sections = parameter->spec().sections;
    for (size_t i = 0; i < sections.size() && moments.mean.defined(); ++i) {
      if (by_muon) {
        state.push_back({sections[i].name + ".momentum_buffer", {parameter, i}, {moments.mean}});
        continue;
      }
      state.push_back({sections[i].name + ".exp_avg", {parameter, i}, {moments.mean}});
      state.push_back({sections[i].name + ".exp_avg_sq", {parameter, i}, {moments.square}});
    }
  }
  return state;
}

double Schedule::rate(int64_t steps_done, int64_t steps) const {
  if (steps_done < warmup_steps) {
    return lr * static_cast<double>(steps_done + 1) / static_cast<double>(warmup_steps);
  }
  if (kind == Kind::kConstant) {
    return lr;
  }
  const int64_t end = decay_steps.value_or(steps);
  if (steps_done >= end) {
    return min_lr;
  }
  const double progress =
      static_cast<double>(steps_done - warmup_steps) / static_cast<double>(end - warmup_steps);
  const double left =
      kind == Kind::kLinear ? 1 - progress : (1 + std::cos(std::numbers::pi * progress)) / 2;
  return min_lr + (lr - min_lr) * left;
}

}  // namespace inphase
