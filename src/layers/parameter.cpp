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
      frozen_(frozen),
      mesh_(&mesh),
      owned_rows_{0, spec_.shape.front()} {
  if (is_sharded()) {
    const RankGroup& replicas = mesh.replicas;
    const int64_t rows = round_up(ceil_div(owned_rows_.size, replicas.size()), kOwnedRowsMultiple);
    owned_rows_ = {replicas.rank() * rows, rows};
  }
}

std::vector<int64_t> Parameter::owned_shape() const {
  std::vector<int64_t> shape = spec_.shape;
  shape.front() = owned_rows_.size;
  return shape;
}

std::vector<int64_t> Parameter::padded_shape() const {
  std::vector<int64_t> shape = owned_shape();
  shape.front() *= is_sharded() ? mesh_->replicas.size() : 1;
  return shape;
}

void Parameter::set_padded_value(const Tensor& padded) {
  padded_value_ = padded;
  value_ = padded.defined() ? padded.narrow(0, 0, spec_.shape.front()) : Tensor();
}

void Parameter::allocate(bool trainable) {
  if (is_gathered_on_demand()) {
    owned_.value = at::zeros(owned_shape(), options_);
  } else {
    set_padded_value(at::zeros(padded_shape(), options_));
    owned_.value = padded_value_.narrow(0, owned_rows_.begin, owned_rows_.size);
  }
  if (trainable && !frozen_ && options_.dtype() == at::kBFloat16) {
    owned_.low_bits = at::zeros(owned_shape(), options_.dtype(at::kShort));
  }
}

void Parameter::take_values(const Parameter& other) {
  if (other.frozen_) {
    owned_ = other.owned_;
    set_padded_value(other.padded_value_);
    return;
  }
  allocate(/*trainable=*/false);
  owned_.value.copy_(other.owned_.value);
  publish();
}

void Parameter::publish() const {
  if (is_sharded() && !is_gathered_on_demand()) {
    mesh_->replicas.named("weights").all_gather_into(padded_value_, owned_.value);
  }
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
  if (!grad_.defined()) {
    padded_grad_ = at::zeros(padded_shape(), options_.dtype(at::kFloat));
    grad_ = padded_grad_.narrow(0, 0, spec_.shape.front());
  }
  return grad_;
}

Tensor Parameter::take_grad_by_owner() {
  grad();
  grad_ = Tensor();
  return std::exchange(padded_grad_, {}).view({mesh_->replicas.size(), -1});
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
  padded_grad_ = grad_ = owned_grad_ = Tensor();
}

Gathered::Gathered(const Unit& unit) {
  for (Parameter* parameter : unit) {
    if (!parameter->value_.defined()) {
      const RankGroup replicas = parameter->mesh_->replicas.named("weights");
      parameter->set_padded_value(replicas.all_gather(parameter->owned_.value));
      gathered_.push_back(parameter);
    }
  }
}

Gathered::~Gathered() {
  for (Parameter* parameter : gathered_) {
    parameter->padded_value_.reset();
    parameter->value_.reset();
  }
}

Parameter& Parameters::add(ParameterSpec spec) {
  const bool frozen = frozen_base_ && !spec.of_adapter;
  open_unit_.push_back(&all_.emplace_back(std::move(spec), options_, frozen, mesh_));
  return all_.back();
}

Parameter& Parameters::add(std::string name, const std::vector<int64_t>& shape, Init init,
                           Split split) {
  const Section section = {.name = std::move(name), .shape = shape, .split = std::move(split)};
  return add({.shape = section.place().shape_in(shape), .sections = {section}, .init = init});
}

Unit Parameters::all() {
  Unit unit;
  for (Parameter& parameter : all_) {
    unit.push_back(&parameter);
  }
  return unit;
}

void Parameters::publish() const {
  for (const Parameter& parameter : all_) {
    parameter.publish();
  }
}

int64_t Parameters::element_count() const {
  int64_t count = 0;
  for (const Parameter& parameter : all_) {
    for (const Section& section : parameter.spec().sections) {
      count += c10::multiply_integers(section.shape);
    }
  }
  return count;
}

}  // namespace inphase
