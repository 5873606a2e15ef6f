// The methods of Parameter that move its tensors between the device and the host.

#include "layers/sections.h"

namespace inphase {

void Parameter::move_low_bits_to_host() {
  if (Tensor& low_bits = owned_.low_bits; low_bits.defined()) {
    low_bits = zeros_on_host(low_bits.sizes(), at::kShort, low_bits.device()).copy_(low_bits);
  }
}

void Parameter::allocate_host_grad() {
  if (host_grad_) {
    host_grad_->values = zeros_on_host(spec_.shape, at::kFloat, options_.device());
  }
}

const Parameter::HostGrad* Parameter::grad_on_host() const {
  return host_grad_ && host_grad_->is_current && !grad_.defined() ? &*host_grad_ : nullptr;
}

void Parameter::start_fetching_grad() {
  if (const HostGrad* on_host = grad_on_host()) {
    padded_grad_ = grad_ = at::empty(spec_.shape, options_.dtype(at::kFloat));
    arriving_grad_ = Transfer(grad_, on_host->values);
  }
}

Transfer Parameter::send_grad_to_host(bool measures) {
  if (!host_grad_) {
    return {};
  }
  HostGrad& on_host = *host_grad_;
  const Tensor on_device = grad();
  on_host.norms = measures ? grad_norms() : Tensor();
  on_host.is_current = true;
  padded_grad_ = grad_ = Tensor();
  return {on_host.values, on_device};
}

void Parameter::send_back_grad() {
  if (has_grad_on_device()) {
    send_grad_to_host(/*measures=*/false).await();
  }
}

Tensor Parameter::grad_norms() {
  if (const HostGrad* on_host = grad_on_host(); on_host != nullptr && on_host->norms.defined()) {
    return on_host->norms;
  }
  Tensors parts;
  for (size_t index = 0; index < spec_.sections.size(); ++index) {
    add_counted_grads({this, index}, parts);
  }
  return norms_of(std::move(parts), options_.device());
}

Tensor Parameter::swap_out() {
  arriving_value_.reset();
  Tensor padded = padded_value_;
  owned_.value = Tensor();
  let_go();
  return padded;
}

void Parameter::start_swapping_in(const Tensor& on_host) {
  set_padded_value(at::empty(on_host.sizes(), options_));
  owned_.value = padded_value_.narrow(0, owned_rows_.begin, owned_rows_.size);
  arriving_value_.emplace(padded_value_, on_host);
}

void Parameter::await_value() {
  if (arriving_value_) {
    arriving_value_.reset();
    value_.refresh();
  }
}

}  // namespace inphase
