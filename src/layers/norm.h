#pragma once

#include "layers/context.h"
#include "ops/norm.h"

namespace inphase {

/// Declares the weight of a norm that starts as the identity.
inline Parameter& add_norm_weight(Parameters& parameters, const std::string& name, int64_t width,
                                  ops::NormOptions options, Split split) {
  return parameters.add(name + ".weight", {width},
                        options.weight_offset == 0 ? Init::kOnes : Init::kZeros, std::move(split));
}

class RmsNorm {
 public:
  /// Inside a branch, on every rank of TP.
  RmsNorm(const LayerContext& context, const std::string& name, int64_t width,
          ops::NormOptions options, bool fixed = false)
      : options_(options) {
    ParameterSpec spec = ParameterSpec::of(
        {.name = name + ".weight", .shape = {width}, .split = Split::summed_copy()},
        options.weight_offset == 0 ? Init::kOnes : Init::kZeros);
    spec.fixed = fixed;
    weight_ = &context.parameters.add(std::move(spec));
  }

  /// Of the residual stream, or of as many as the options have groups.
  RmsNorm(const LayerContext& context, const std::string& name, ops::NormOptions options)
      : weight_(&add_norm_weight(context.parameters, name, context.hidden_width * options.groups,
                                 options, {.summed = context.mesh.layout.sp})),
        options_(options) {}

  ops::NormResult forward(const Tensor& x) const {
    return ops::rms_norm(x, weight_->tracked(), options_);
  }

  ops::SplitNorm split() const { return {weight_->value(), options_}; }

 private:
  Parameter* weight_;
  ops::NormOptions options_;
};

}  // namespace inphase
