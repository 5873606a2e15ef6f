#pragma once

#include <deque>
#include <string>

#include "ops/adamw.h"

namespace inphase {

/// One tensor of a checkpoint.
struct Section {
  std::string name;
  std::vector<int64_t> shape;
};

/// How a model without pretrained weights starts.
enum class Init { kNormal, kZeros, kOnes, kConv, kLogDecayRate, kTimeStepBias };

/// All that loading, export, checkpoints and the optimizer know about a parameter.
struct ParameterSpec {
  std::vector<Section> sections;  // fused by stacking their rows
  Init init = Init::kNormal;
  int64_t row_multiple = 1;  // rows of zeros pad it to this, to align what it computes

  /// Matrices are held in the model's dtype. Everything else is small, and stays in float32.
  bool is_matrix() const { return sections.front().shape.size() == 2; }
};

/// Weights are not autograd leaves, which would round their gradients to the weights' dtype.
/// Each backward adds into the float32 `grad()` instead.
class Parameter {
 public:
  Parameter(ParameterSpec spec, at::TensorOptions model_options);

  const ParameterSpec& spec() const { return spec_; }

  /// Makes room for the values, all zero. Only a trainable parameter has float32 precision.
  void allocate(bool trainable);

  const Tensor& value() const { return weights_.value; }
  const ops::MasterWeights& weights() const { return weights_; }

  /// The value of a float32 parameter, as an op's input whose gradient lands in `grad()`.
  Tensor tracked();

  /// Starts at zero, and takes memory only until `release_grad`.
  const Tensor& grad();
  void release_grad() { grad_ = Tensor(); }

  /// One section's rows of any tensor that is shaped like the value.
  Tensor section_of(const Tensor& whole, size_t section) const;
  ops::MasterWeights section_weights(size_t section) const;

 private:
  ParameterSpec spec_;
  at::TensorOptions options_;
  ops::MasterWeights weights_;
  Tensor grad_;
};

/// A model's parameters, in the order of their declaration and at fixed addresses.
class Parameters {
 public:
  explicit Parameters(at::TensorOptions options) : options_(options) {}

  Parameter& add(ParameterSpec spec) { return all_.emplace_back(std::move(spec), options_); }
  Parameter& add(std::string name, std::vector<int64_t> shape, Init init) {
    return add({.sections = {{std::move(name), std::move(shape)}}, .init = init});
  }

  at::TensorOptions options() const { return options_; }
  int64_t element_count() const;

  auto begin() { return all_.begin(); }
  auto end() { return all_.end(); }

 private:
  at::TensorOptions options_;
  std::deque<Parameter> all_;
};

/// A section of a parameter, which is the unit that checkpoints store.
struct SectionRef {
  Parameter* parameter;
  size_t index;

  const Section& section() const { return parameter->spec().sections[index]; }
  ops::MasterWeights weights() const { return parameter->section_weights(index); }
  Tensor part_of(const Tensor& whole) const { return parameter->section_of(whole, index); }
};

std::vector<SectionRef> sections_of(Parameters& parameters);

}  // namespace inphase
