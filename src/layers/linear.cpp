#include "layers/linear.h"

#include "core/autograd.h"

namespace inphase {

Linear::Linear(const LayerContext& context, int64_t input_width, const std::vector<Output>& outputs,
               Options options)
    : numerics_(context.numerics) {
  ParameterSpec weight = {.fixed = options.fixed};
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
  weight_ = options.sensitive ? &context.parameters.add(std::move(weight))
                              : &context.add_quantised(std::move(weight));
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
  const bool learns = at::GradMode::is_enabled() && !weight_->is_frozen();
  auto [out, input] = ops::project(x, weight_->quantised(), residual, numerics_, learns);
  Tensor low;
  if (lora_) {
    low = lora_->reduce(x);
    out = lora_->expand(low, out);
  }
  if (at::GradMode::is_enabled()) {
    const auto backward = [this, learns, input, low, lora_input = lora_ ? x : Tensor(),
                           added = residual.defined()](const Tensors& grads) {
      const Tensor d_out = grads[0].contiguous();
      const Tensor d_x = ops::project_back(d_out, weight_->quantised(), input,
                                           learns ? weight_->grad() : Tensor());
      if (lora_) {
        d_x.add_(lora_->backward(lora_input, low, d_out));
      }
      return Tensors{d_x, added ? d_out : Tensor()};
    };
    record_backward("Linear", {x, residual}, {out}, backward);
  }
  return bias_ == nullptr ? out : (out + bias_->tracked()).to(out.scalar_type());
}

}  // namespace inphase
