#include "layers/linear.h"

#include "core/autograd.h"
#include "ops/gemm.h"

namespace inphase {

Linear::Linear(const LayerContext& context, int64_t input_width, const std::vector<Output>& outputs,
               Options options)
    : numerics_(context.numerics) {
  ParameterSpec weight;
  ParameterSpec bias = {.init = Init::kZeros};
  int64_t width = 0;
  for (const Output& output : outputs) {
    weight.sections.push_back({output.name + ".weight", {output.width, input_width}, width});
    bias.sections.push_back({output.name + ".bias", {output.width}, width});
    width += output.width;
  }
  bias.shape = {round_up(width, options.width_multiple)};
  weight.shape = {bias.shape.front(), input_width};
  weight_ = &context.parameters.add(std::move(weight));
  if (options.bias) {
    bias_ = &context.parameters.add(std::move(bias));
  }
  lora_ = Lora::declare(context, weight_->spec());
}

Tensor Linear::forward(const Tensor& x, const Tensor& residual) const {
  Tensor out = ops::project(x, weight_->value(), residual, numerics_);
  Tensor low;
  if (lora_) {
    low = lora_->reduce(x);
    out = lora_->expand(low, out);
  }
  if (at::GradMode::is_enabled()) {
    record_backward("Linear", {x, residual}, {out},
                    [this, x, low, added = residual.defined()](const Tensors& grads) {
                      const Tensor d_out = grads[0].contiguous();
                      return Tensors{backward(x, low, d_out), added ? d_out : Tensor()};
                    });
  }
  return bias_ == nullptr ? out : (out + bias_->tracked()).to(out.scalar_type());
}

Tensor Linear::backward(const Tensor& x, const Tensor& low, const Tensor& d_out) const {
  if (!weight_->is_frozen()) {
    ops::accumulate_weight_grad(weight_->grad(), d_out, x);
  }
  Tensor d_x = ops::project_back(d_out, weight_->value());
  if (lora_) {
    d_x.add_(lora_->backward(x, low, d_out));
  }
  return d_x;
}

}  // namespace inphase
