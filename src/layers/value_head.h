#pragma once

#include "layers/context.h"

namespace inphase {

/// A critic's last layer: one number for each row, in float32. It starts at zero.
class ValueHead {
 public:
  explicit ValueHead(const LayerContext& context)
      : weight_(declare(context, "value_head.weight", context.hidden_width)),
        bias_(declare(context, "value_head.bias", 1)) {}

  /// It is replicated under TP, so the caller must divide the loss by the TP size.
  Tensor forward(const Tensor& hidden) const {
    return at::mv(hidden.to(at::kFloat), weight_->tracked()) + bias_->tracked();
  }

 private:
  static Parameter* declare(const LayerContext& context, const char* name, int64_t size) {
    ParameterSpec spec = ParameterSpec::of(
        {.name = name, .shape = {size}, .split = Split::summed_copy()}, Init::kZeros);
    spec.of_adapter = true;  // like an adapter, it is in no model's folder and is always trained
    return &context.parameters.add(std::move(spec));
  }

  Parameter* weight_;
  Parameter* bias_;
};

}  // namespace inphase
