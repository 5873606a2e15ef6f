#pragma once

#include "layers/parameter.h"
#include "ops/norm.h"

namespace inphase {

/// Declares the weight of a norm that starts as the identity.
inline Parameter& add_norm_weight(Parameters& parameters, const std::string& name, int64_t width,
                                  ops::NormOptions options) {
  return parameters.add(name + ".weight", {width},
                        options.weight_offset == 0 ? Init::kOnes : Init::kZeros);
}

class RmsNorm {
 public:
  RmsNorm(Parameters& parameters, const std::string& name, int64_t width, ops::NormOptions options)
      : weight_(&add_norm_weight(parameters, name, width, options)), options_(options) {}

  ops::NormResult forward(const Tensor& x) const {
    return ops::rms_norm(x, weight_->tracked(), options_);
  }

 private:
  Parameter* weight_;
  ops::NormOptions options_;
};

}  // namespace inphase
