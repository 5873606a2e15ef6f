#pragma once

#include "layers/block.h"
#include "layers/linear.h"
#include "ops/swiglu.h"

namespace inphase {

/// The SwiGLU feed-forward network.
class Mlp : public Branch {
 public:
  Mlp(const LayerContext& context, const std::string& name, int64_t width, bool bias)
      : gate_up_(context, context.hidden_width,
                 {{name + ".gate_proj", width}, {name + ".up_proj", width}}, {.bias = bias}),
        down_(context, width, {{name + ".down_proj", context.hidden_width}}, {.bias = bias}) {}

  Tensor forward(const Tensor& x, const Tensor& residual, const ops::Batch& /*batch*/,
                 const Cache* /*cache*/) const override {
    return down_.forward(ops::swiglu(gate_up_.forward(x)), residual);
  }

  bool has_decode_kernels() const override { return true; }

 private:
  Linear gate_up_;
  Linear down_;
};

}  // namespace inphase
