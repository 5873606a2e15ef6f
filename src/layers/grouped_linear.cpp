#include "layers/grouped_linear.h"

#include "core/autograd.h"
#include "ops/gemm.h"

namespace inphase {

using Format = ops::Quantisation::Format;

GroupedLinear::GroupedLinear(const LayerContext& context, const std::string& name, Shape shape)
    : rows_(shape.rows) {
  const int64_t all_rows = shape.groups * shape.rows;
  const Section section = {.name = name + ".weight",
                           .shape = {all_rows, shape.columns},
                           .split = Split::of_rows(context.mesh.tp, {all_rows}),
                           .stacked = shape.groups};
  weight_ = &context.parameters.add(ParameterSpec::of(section, Init::kNormal));
  if (shape.takes_adapter) {
    lora_ = Lora::declare(context, weight_->spec());
  }
  if (context.tuning.quantisation.format == Format::kMxFp8) {
    quantisation_ = context.tuning.quantisation;
  }
}

std::string GroupedLinear::method() const {
  const char* dtype = weight_->options().dtype() == at::kFloat ? "float32" : "bfloat16";
  return c10::str("one strided batched product in ",
                  quantisation_.format == Format::kMxFp8 ? "emulated MXFP8" : dtype);
}

Tensor GroupedLinear::select(const Tensor& weight, Part part) const {
  const Tensor rows =
      part.as_one ? weight.unsqueeze(0)
                  : weight.unflatten(0, {-1, rows_}).narrow(1, part.rows.begin, part.rows.size);
  return part.transposed ? rows.transpose(1, 2) : rows;
}

Tensor GroupedLinear::product(const Tensor& x, Part part) const {
  const at::NoGradGuard no_grad;
  const Tensor weight = lora_ ? lora_->merged_with(weight_->value()) : weight_->value();
  return ops::project_groups(quantisation_.round_activation(x, 2),
                             quantisation_.round_activation(select(weight, part), 2));
}

void GroupedLinear::accumulate_grad(const Tensor& x, const Tensor& d_out, Part part) const {
  if (weight_->is_frozen() && !lora_) {
    return;
  }
  const Tensor grad = lora_ ? at::zeros_like(weight_->value(), at::kFloat) : weight_->grad();
  ops::accumulate_group_grads(select(grad, part), quantisation_.round_activation(d_out, 0),
                              quantisation_.round_activation(x, 0));
  if (lora_) {
    lora_->backward_from_merged(grad);
  }
}

Tensor GroupedLinear::forward(const Tensor& x, Part part) const {
  Tensor out = product(x, part);
  if (at::GradMode::is_enabled()) {
    record_backward("GroupedLinear", {x}, {out}, [this, x, part](const Tensors& grads) {
      accumulate_grad(x, grads[0], part);
      return Tensors{product(grads[0], {part.rows, !part.transposed, part.as_one})};
    });
  }
  return out;
}

}  // namespace inphase
