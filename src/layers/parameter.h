#pragma once

#include <deque>
#include <string>

#include "ops/adamw.h"

namespace inphase {

/// One tensor of a checkpoint, and where it lies in its parameter.
struct Section {
  std::string name;
  std::vector<int64_t> shape;
  int64_t first_row = 0;
  int64_t first_column = 0;
};

/// How a model without pretrained weights starts.
enum class Init { kNormal, kZeros, kOnes, kFanIn, kLogDecayRate, kTimeStepBias };

/// All that loading, export, checkpoints and the optimizer know about a parameter.
struct ParameterSpec {
  std::vector<int64_t> shape;
  std::vector<Section> sections;  // whatever lies outside them is zero, and stays zero
  Init init = Init::kNormal;
  bool of_adapter = false;

  /// Matrices are held in the model's dtype. Everything else is small, and stays in float32.
  bool is_matrix() const { return shape.size() == 2; }
};

/// Weights are not autograd leaves, which would round their gradients to the weights' dtype.
/// Each backward adds into the float32 `grad()` instead.
class Parameter {
 public:
  Parameter(ParameterSpec spec, at::TensorOptions model_options, bool frozen);

  const ParameterSpec& spec() const { return spec_; }

  /// A frozen parameter gets no gradient.
  bool is_frozen() const { return frozen_; }

  /// Makes room for the values, all zero. Only a trainable parameter has float32 precision.
  void allocate(bool trainable);

  /// In place of `allocate`: reads the memory of another model's parameter.
  void share(const Parameter& other) { weights_ = other.weights_; }

  const Tensor& value() const { return weights_.value; }
  const ops::MasterWeights& weights() const { return weights_; }

  /// The value of a float32 parameter, as an op's input whose gradient lands in `grad()`.
  Tensor tracked();

  /// Starts at zero, and takes memory only until `release_grad`.
  const Tensor& grad();
  void release_grad() { grad_ = Tensor(); }

  /// One section's part of any tensor that is shaped like the value.
  Tensor section_of(const Tensor& whole, size_t section) const;
  ops::MasterWeights section_weights(size_t section) const;

 private:
  ParameterSpec spec_;
  at::TensorOptions options_;
  bool frozen_;
  ops::MasterWeights weights_;
  Tensor grad_;
};

/// A model's parameters, in the order of their declaration and at fixed addresses.
class Parameters {
 public:
  /// With `frozen_base`, only an adapter's parameters learn.
  Parameters(at::TensorOptions options, bool frozen_base)
      : options_(options), frozen_base_(frozen_base) {}

  Parameter& add(ParameterSpec spec) {
    const bool frozen = frozen_base_ && !spec.of_adapter;
    return all_.emplace_back(std::move(spec), options_, frozen);
  }
  Parameter& add(std::string name, const std::vector<int64_t>& shape, Init init) {
    return add({.shape = shape, .sections = {{std::move(name), shape}}, .init = init});
  }

  at::TensorOptions options() const { return options_; }
  int64_t element_count() const;

  auto begin() { return all_.begin(); }
  auto end() { return all_.end(); }

 private:
  at::TensorOptions options_;
  bool frozen_base_;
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
