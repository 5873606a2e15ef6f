#pragma once

#include "checkpoint/safetensors.h"
#include "models/model.h"

namespace inphase {

/// A block of one of a model's tensors, in any dtype.
using WeightSource = std::function<Tensor(const Section& section, const Box& box)>;

/// A LoRA adapter's weights on the host, independent of any model. Folders use PEFT's format.
class Adapter {
 public:
  /// Refuses LoRA variants with different maths, such as DoRA. Beside an adapter on the head, peft
  /// saves the head's own weight, which only `load_into` can check.
  static Adapter read(const Path& folder, bool may_hold_head = true);
  static Adapter of(Model& model);

  /// Builds an adapter from the LoRA tensors among `names`.
  static Adapter among(const std::vector<std::string>& names,
                       const std::function<Tensor(const std::string&)>& read, double alpha,
                       const Path& source);

  /// What a model must be declared with to take this adapter.
  LoraOptions options() const;
  void load_into(Model& model) const;

  /// An A or a B, by any name of it. Refuses another shape.
  const Tensor& factor(const std::string& name, at::IntArrayRef shape) const;

  /// The weights of `base` with the adapter added in, in float32.
  WeightSource merged_with(WeightSource base) const;

  /// Replaces `destination`. `prefix` starts the trunk's tensor names in `base_model`.
  void write(const Path& destination, const std::string& prefix, const std::string& base_model,
             const std::function<void(const Path& folder)>& add_files = {}) const;

 private:
  /// Those of experts are stacked, one expert's below the other's.
  struct Factors {
    Tensor down;  // A: [rank, inputs]
    Tensor up;    // B: [outputs, rank]
  };

  void add(const std::string& name, const Tensor& values);
  int64_t rank() const { return modules_.begin()->second.up.size(-1); }
  void check_head(const SectionRef& head) const;

  double alpha_ = 0;
  std::map<std::string, Factors> modules_;  // keyed by module name, starting at "layers."
  Tensor score_;                            // a reward model's head, if the adapter is for one
  Tensor head_;                             // the LM head's frozen weight, if the file has it
};

}  // namespace inphase
