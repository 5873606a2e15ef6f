#pragma once

#include "layers/context.h"

namespace inphase {

inline constexpr const char* kScoreName = "score.weight";

/// The last layer of a critic or of a reward model: one number for each row, in float32. A new one
/// starts at zero.
class ValueHead {
 public:
  static ValueHead of_critic(const LayerContext& context) {
    const auto declare = [&](const char* name, int64_t size) {
      ParameterSpec spec = spec_of(name, {size});
      spec.of_adapter = true;  // like an adapter, it is in no model's folder and is always trained
      return &context.parameters.add(std::move(spec));
    };
    return {declare("value_head.weight", context.hidden_width), declare("value_head.bias", 1)};
  }

  static ValueHead of_reward_model(const LayerContext& context) {
    ParameterSpec spec = spec_of(kScoreName, {1, context.hidden_width});
    spec.scores = spec.stays_float = true;
    return {&context.parameters.add(std::move(spec)), nullptr};
  }

  /// It is replicated under TP, so the caller must divide the loss by the TP size.
  Tensor forward(const Tensor& hidden) const {
    const Tensor values = at::mv(hidden.to(at::kFloat), weight_->tracked().flatten());
    return bias_ != nullptr ? values + bias_->tracked() : values;
  }

 private:
  ValueHead(Parameter* weight, Parameter* bias) : weight_(weight), bias_(bias) {}

  static ParameterSpec spec_of(const char* name, std::vector<int64_t> shape) {
    return ParameterSpec::of(
        {.name = name, .shape = std::move(shape), .split = Split::summed_copy()}, Init::kZeros);
  }

  Parameter* weight_;
  Parameter* bias_;
};

}  // namespace inphase
