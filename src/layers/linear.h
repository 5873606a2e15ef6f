#pragma once

#include "layers/lora.h"

namespace inphase {

/// One or more of a checkpoint's linear layers that read the same input, fused into one product.
class Linear {
 public:
  struct Output {
    std::string name;  // without ".weight"
    int64_t width;
  };
  struct Options {
    bool bias = false;
    int64_t width_multiple = 1;  // columns of zeros pad the output to this
  };

  Linear(const LayerContext& context, int64_t input_width, const std::vector<Output>& outputs,
         Options options);

  /// `residual`, if defined, is added inside the product.
  Tensor forward(const Tensor& x, const Tensor& residual = {}) const;

 private:
  Tensor backward(const Tensor& x, const Tensor& low, const Tensor& d_out) const;

  ops::Numerics numerics_;
  Parameter* weight_;
  Parameter* bias_ = nullptr;
  std::optional<Lora> lora_;
};

}  // namespace inphase
