#include "layers/parameter.h"

#include "core/autograd.h"

namespace inphase {

Parameter::Parameter(ParameterSpec spec, at::TensorOptions model_options, bool frozen)
    : spec_(std::move(spec)),
      options_(spec_.is_matrix() ? model_options : model_options.dtype(at::kFloat)),
      frozen_(frozen) {}

void Parameter::allocate(bool trainable) {
  weights_.value = at::zeros(spec_.shape, options_);
  if (trainable && !frozen_ && value().scalar_type() == at::kBFloat16) {
    weights_.low_bits = at::zeros(spec_.shape, options_.dtype(at::kShort));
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
    grad_ = at::zeros(value().sizes(), options_.dtype(at::kFloat));
  }
  return grad_;
}

Tensor Parameter::section_of(const Tensor& whole, size_t section) const {
  const Section& part = spec_.sections[section];
  const Tensor rows = whole.narrow(0, part.first_row, part.shape.front());
  return spec_.is_matrix() ? rows.narrow(1, part.first_column, part.shape.back()) : rows;
}

ops::MasterWeights Parameter::section_weights(size_t section) const {
  const Tensor& low_bits = weights_.low_bits;
  return {section_of(value(), section),
          low_bits.defined() ? section_of(low_bits, section) : Tensor()};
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

std::vector<SectionRef> sections_of(Parameters& parameters) {
  std::vector<SectionRef> sections;
  for (Parameter& parameter : parameters) {
    for (size_t index = 0; index < parameter.spec().sections.size(); ++index) {
      sections.push_back({&parameter, index});
    }
  }
  return sections;
}

}  // namespace inphase
