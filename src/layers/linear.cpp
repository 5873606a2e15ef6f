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
  for (const auto& [name, whole_width, split] : outputs) {
    weight.sections.push_back({name + ".weight", {whole_width, input_width}, width, 0, split});
    bias.sections.push_back(
        {name + ".bias", {whole_width}, width, 0, split.by_columns ? Split::summed_copy() : split});
    width += weight.sections.back().place().rows.size;
  }
  bias.shape = {round_up(width, options.width_multiple)};
  weight.shape = {bias.shape.front(), weight.sections.front().place().columns.size};
  weight_ = &context.parameters.add(std::move(weight));
  if (options.bias) {
    Parameter& declared = context.parameters.add(std::move(bias));
    // Of the parts of a sum, only the first takes the bias.
    if (!outputs.front().split.by_columns || context.mesh.tp.is_first()) {
      bias_ = &declared;
    }
  }
  lora_ = Lora::declare(context, weight_->spec());
}

Linear Linear::into_branch(const LayerContext& context, const std::vector<Output>& outputs,
                           Options options) {
  return {context, context.hidden_width, outputs, options};
}

Linear Linear::out_of_branch(const LayerContext& context, const std::string& name,
                             int64_t input_width, bool bias) {
  const Output output = {name, context.hidden_width,
                         Split::of_columns(context.mesh.tp, input_width)};
  return {context, input_width, {output}, {.bias = bias}};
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
