#include "layers/linear.h"

#include "core/autograd.h"
#include "kernels/skinny_gemm.h"
#include "ops/fused_gemms.h"
#include "ops/gemm.h"
#include "ops/graphs.h"
#include "ops/swiglu.h"

namespace inphase {
namespace {

/// Runs two GEMMs that read x. In a decode step neither fills the GPU, so they run side by side,
/// unless they are skinny, and overlap already.
void run_both([[maybe_unused]] const Tensor& x, const std::function<void()>& first,
              const std::function<void()>& second) {
  if constexpr (kCudaBuilt) {
    if (x.is_cuda() && x.size(0) > kernels::kSkinnyRows) {
      ops::cuda::run_side_by_side(first, second);
      return;
    }
  }
  first();
  second();
}

}  // namespace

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
  site_ = context.add_adapter_site(weight_->spec());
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

void Linear::record(const Tensor& x, const Tensor& residual, const Tensor& low,
                    const ops::Projection& product) const {
  if (!at::GradMode::is_enabled()) {
    return;
  }
  const auto backward = [this, has_grad = learns(), input = product.input, low,
                         adapters = row_adapters(),
                         lora_input = lora_ || row_adapters() ? x : Tensor(),
                         added = residual.defined()](const Tensors& grads) {
    const Tensor d_out = grads[0].contiguous();
    Tensor d_x = ops::project_back(d_out, weight_->quantised(), input,
                                   has_grad ? weight_->grad() : Tensor());
    if (adapters) {
      d_x = adapters->backward(d_x, site_.value_or(0), lora_input, d_out, 0);
    }
    return Tensors{lora_ ? lora_->backward(lora_input, low, d_out, d_x) : d_x,
                   added ? d_out : Tensor()};
  };
  record_backward("Linear", {x, residual}, {product.out}, backward);
}

bool Linear::is_skinny([[maybe_unused]] const Tensor& x) const {
  if constexpr (kCudaBuilt) {
    const ops::Quantisation& quantisation = weight_->spec().quantisation;
    // Training rounds between a base's GEMM and an adapter's, and adds up FP8 in another order.
    const bool has_right_bits = numerics_ == ops::Numerics::kFast ||
                                (!lora_ && quantisation.format == ops::Quantisation::Format::kNone);
    if (at::GradMode::is_enabled() || row_adapters() || bias_ != nullptr || !has_right_bits ||
        quantisation.emulates_activations() || (lora_ && !quantisation.emulated)) {
      return false;
    }
    const ops::QuantisedWeight& weight = weight_->quantised();
    if (weight.rounded.values.defined()) {
      return ops::cuda::is_skinny(x, weight.rounded.values);
    }
    return weight.packed.defined() && numerics_ == ops::Numerics::kFast &&
           ops::cuda::is_skinny(x, weight.packed);
  }
  return false;
}

Tensor Linear::forward_skinny([[maybe_unused]] const Tensor& x,
                              ops::cuda::SkinnyOptions options) const {
  options.numerics = numerics_;
  if constexpr (kCudaBuilt) {
    if (lora_) {
      options.adapter_x = lora_->reduce(x);
      options.adapter_weight = lora_->up();
    }
    const ops::QuantisedWeight& weight = weight_->quantised();
    return weight.rounded.values.defined() ? ops::cuda::skinny_gemm(x, weight.rounded, options)
                                           : ops::cuda::skinny_gemm(x, weight.packed, options);
  }
  return {};
}

Tensor Linear::forward(const Tensor& x, const Tensor& residual) const {
  if (is_skinny(x)) {
    return forward_skinny(x, {.residual = residual});
  }
  ops::Projection product;
  Tensor low;
  const auto project = [&] {
    product = ops::project(x, weight_->quantised(), residual, numerics_, learns());
  };
  if (lora_) {
    run_both(x, project, [&] { low = lora_->reduce(x); });
    product.out = lora_->expand(low, product.out);
  } else {
    project();
  }
  if (const auto adapters = row_adapters()) {
    product.out = adapters->add_to(product.out, site_.value_or(0), x, 0);
  }
  record(x, residual, low, product);
  const Tensor& out = product.out;
  return bias_ == nullptr ? out : (out + bias_->tracked()).to(out.scalar_type());
}

Tensor Linear::record_only(const Tensor& x, const Tensor& residual) const {
  // An FP8 GEMM also rounds x for the weight's gradient.
  if (bias_ != nullptr || !weight_->spec().quantisation.emulated) {
    return forward(x, residual);
  }
  Tensor out = unset_output(x);
  record(x, residual, lora_ ? lora_->reduce(x) : Tensor(), {out, {learns() ? x : Tensor()}});
  return out;
}

Tensor Linear::forward_gated(const Tensor& x) const {
  if (is_skinny(x) && fits_skinny_swiglu()) {
    return forward_skinny(x, {.swiglu = true});
  }
  return ops::swiglu(forward(x));
}

Tensor Linear::forward_gated_into(const Linear& down, const Tensor& x, const Tensor& residual,
                                  bool only_records) const {
  if constexpr (kCudaBuilt) {
    if (is_plain() && down.is_plain() && ops::fuses_swiglu(x, weight_->value(), numerics_)) {
      const auto [gate_up, inner] =
          ops::cuda::project_swiglu(x, weight_->value(), at::GradMode::is_enabled());
      record(x, {}, {}, {gate_up, {learns() ? x : Tensor()}});
      Tensor out =
          only_records
              ? down.unset_output(inner)
              : ops::project(inner, down.weight_->quantised(), residual, numerics_, false).out;
      if (at::GradMode::is_enabled()) {
        const auto backward = [weight = down.weight_, gate_up = gate_up.detach(),
                               kept = down.learns() ? inner : Tensor(),
                               added = residual.defined()](const Tensors& grads) {
          const Tensor d_out = grads[0].contiguous();
          const Tensor d_gate_up =
              ops::with_weight_grad(kept.defined() ? weight->grad() : Tensor(), d_out, kept, [&] {
                return ops::cuda::project_back_through_swiglu(d_out, weight->value(), gate_up);
              });
          return Tensors{d_gate_up, added ? d_out : Tensor()};
        };
        record_backward("GatedLinear", {gate_up, residual}, {out}, backward);
      }
      return out;
    }
  }
  const Tensor inner = forward_gated(x);
  return only_records ? down.record_only(inner, residual) : down.forward(inner, residual);
}

}  // namespace inphase
