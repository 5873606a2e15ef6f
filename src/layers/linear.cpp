#include "layers/linear.h"

#include "core/autograd.h"
#include "ops/gemm.h"

namespace inphase {

Linear::Linear(const LayerContext& context, int64_t input_width, const std::vector<Output>& outputs,
               Options options)
    : numerics_(context.numerics) {
  ParameterSpec weight = {.row_multiple = options.width_multiple};
  ParameterSpec bias = {.init = Init::kZeros, .row_multiple = options.width_multiple};
  for (const Output& output : outputs) {
    weight.sections.push_back({output.name + ".weight", {output.width, input_width}});
    bias.sections.push_back({output.name + ".bias", {output.width}});
  }
  weight_ = &context.parameters.add(std::move(weight));
  if (options.bias) {
    bias_ = &context.parameters.add(std::move(bias));
  }
}

Tensor Linear::forward(const Tensor& x, const Tensor& residual) const {
  Tensor out = ops::project(x, weight_->value(), residual, numerics_);
  if (at::GradMode::is_enabled()) {
    const auto backward = [weight = weight_, x, added = residual.defined()](const Tensors& grads) {
      const Tensor d_out = grads[0].contiguous();
      ops::accumulate_weight_grad(weight->grad(), d_out, x);
      return Tensors{ops::project_back(d_out, weight->value()), added ? d_out : Tensor()};
    };
    record_backward("Linear", {x, residual}, {out}, backward);
  }
  return bias_ == nullptr ? out : (out + bias_->tracked()).to(out.scalar_type());
}

}  // namespace inphase
