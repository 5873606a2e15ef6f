#include "layers/parameter.h"

#include "core/autograd.h"

namespace inphase {
namespace {

// Keeps every replica's first row aligned for the kernels, whatever the width.
constexpr int64_t kOwnedRowsMultiple = 8;

}  // namespace

Parameter::Parameter(ParameterSpec spec, at::TensorOptions model_options, bool frozen,
                     const Mesh& mesh)
    : spec_(std::move(spec)),
      options_(spec_.is_matrix() ? model_options : model_options.dtype(at::kFloat)),
      model_dtype_(model_options.dtype().toScalarType()),
      frozen_(frozen),
      mesh_(&mesh),
      owned_rows_{0, spec_.shape.front()},
      value_{spec_.quantisation} {
  if (is_sharded()) {
    const int64_t rows =
        round_up(ceil_div(owned_rows_.size, replicas().size()), kOwnedRowsMultiple);
    owned_rows_ = {replicas().rank() * rows, rows};
  }
}

std::vector<int64_t> Parameter::owned_shape() const {
  std::vector<int64_t> shape = spec_.shape;
  shape.front() = owned_rows_.size;
  return shape;
}

std::vector<int64_t> Parameter::padded_shape() const {
  std::vector<int64_t> shape = owned_shape();
  shape.front() *= is_sharded() ? replicas().size() : 1;
  return shape;
}

void Parameter::set_padded_value(const Tensor& padded) {
  ++version_;
  padded_value_ = padded;
  value_ = {spec_.quantisation,
            padded.defined() ? padded.narrow(0, 0, spec_.shape.front()) : Tensor()};
}

void Parameter::hold(const Tensor& padded) {
  set_padded_value(padded);
  value_.refresh();
}

void Parameter::pack_as(const ops::Packing& packing) {
  spec_.packing = packing;
  frozen_ = spec_.replicated = true;
  owned_rows_ = {0, spec_.shape.front()};
}

ops::MasterWeights Parameter::masters() const {
  return is_packed() && !owned_.value.defined() ? ops::MasterWeights{value_.packed.unpack().cpu()}
                                                : owned_;
}

void Parameter::allocate(bool trainable) {
  if (is_packed()) {
    value_.packed = {spec_.packing, spec_.shape.front(), options_};
    return;
  }
  if (is_gathered_on_demand()) {
    owned_.value = at::zeros(owned_shape(), options_);
  } else {
    set_padded_value(at::zeros(padded_shape(), options_));
    owned_.value = padded_value_.narrow(0, owned_rows_.begin, owned_rows_.size);
  }
  if (trainable && (!frozen_ || spec_.fixed) && options_.dtype() == at::kBFloat16) {
    owned_.low_bits = at::zeros(owned_shape(), options_.dtype(at::kShort));
  }
}

void Parameter::round_value_to(at::ScalarType dtype) {
  owned_.value = owned_.value.clone();
  rounded_to_ = dtype;
}

void Parameter::take_values(const Parameter& other) {
  if (other.frozen_ && spec_.is_matrix()) {
    if (other.is_packed()) {
      pack_as(other.spec_.packing);
    }
    owned_ = other.owned_;
    padded_value_ = other.padded_value_;
    value_ = other.value_;
    return;
  }
  allocate(/*trainable=*/false);
  owned_.value.copy_(spec_.is_matrix() ? other.owned_.value : other.value());
  publish();
}

void Parameter::publish() {
  ++version_;
  if (is_gathered_on_demand()) {
    return;
  }
  if (is_packed() && owned_.value.defined()) {
    value_.packed.quantise(std::exchange(owned_.value, {}));
  } else if (is_sharded()) {
    replicas().named("weights").all_gather_into(padded_value_, owned_.value);
  } else if (rounded_to_) {
    padded_value_.copy_(ops::round_weights(owned_.value, *rounded_to_));
  }
  value_.refresh();
}

Tensor Parameter::tracked() {
  if (frozen_ || !at::GradMode::is_enabled()) {
    return value();
  }
  Tensor alias = value().detach();
  record_backward("Parameter", {}, {alias}, [this](const Tensors& grads) {
    grad().add_(grads[0]);
    return Tensors();
  });
  return alias;
}

const Tensor& Parameter::grad() {
  start_fetching_grad();
  arriving_grad_.await();
  if (!grad_.defined()) {
    padded_grad_ = at::zeros(padded_shape(), options_.dtype(at::kFloat));
    grad_ = padded_grad_.narrow(0, 0, spec_.shape.front());
  }
  return grad_;
}

Tensor Parameter::take_grad_by_owner() {
  grad();
  grad_ = Tensor();
  return std::exchange(padded_grad_, {}).view({replicas().size(), -1});
}

const Tensor& Parameter::owned_grad() {
  if (!is_sharded()) {
    return grad();
  }
  if (!owned_grad_.defined()) {
    owned_grad_ = at::zeros(owned_shape(), options_.dtype(at::kFloat));
  }
  return owned_grad_;
}

void Parameter::release_grad() {
  arriving_grad_.await();
  padded_grad_ = grad_ = owned_grad_ = Tensor();
  if (host_grad_) {
    host_grad_->is_current = false;
  }
}

Parameter& Parameters::add(ParameterSpec spec) {
  const bool frozen =
      spec.fixed || spec.frozen || (frozen_base_ && !spec.of_adapter && !spec.scores);
  open_unit_.push_back(&all_.emplace_back(std::move(spec), options_, frozen, mesh_));
  return all_.back();
}

Parameter& Parameters::add(std::string name, const std::vector<int64_t>& shape, Init init,
                           Split split) {
  return add(ParameterSpec::of({.name = std::move(name), .shape = shape, .split = std::move(split)},
                               init));
}

Unit Parameters::all() {
  Unit unit;
  for (Parameter& parameter : all_) {
    unit.push_back(&parameter);
  }
  return unit;
}

void Parameters::publish() {
  for (Parameter& parameter : all_) {
    parameter.publish();
  }
}

int64_t Parameters::element_count() const {
  int64_t count = 0;
  for (const Parameter& parameter : all_) {
    for (const Section& section : parameter.spec().sections) {
      count += parameter.spec().steers_router ? 0 : c10::multiply_integers(section.shape);
    }
  }
  return count;
}

}  // namespace inphase
