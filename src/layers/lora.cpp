#include "layers/lora.h"

#include "ops/gemm.h"

namespace inphase {

std::optional<Lora> Lora::declare(const LayerContext& context, const ParameterSpec& base) {
  const int64_t rank = context.lora.rank;
  const int64_t inputs = base.shape.back();
  ParameterSpec down = {.init = Init::kFanIn, .of_adapter = true};
  ParameterSpec up = {.init = Init::kZeros, .of_adapter = true};
  int64_t ranks = 0;
  for (const Section& section : base.sections) {
    const std::string module = section.name.substr(0, section.name.rfind('.'));
    if (context.lora.adapts(module)) {
      // Under TP one factor is sharded like the weight; the other gets partial gradients.
      // Both factors of a weight that is not sharded are copied as it is.
      const bool by_columns = section.split.by_columns;
      const Split copy = section.split.ranges.empty() ? section.split : Split::summed_copy();
      down.sections.push_back({c10::str(module, kLoraDown),
                               {rank, section.shape.back()},
                               ranks,
                               0,
                               by_columns ? section.split : copy});
      up.sections.push_back({c10::str(module, kLoraUp),
                             {section.shape.front(), rank},
                             section.first_row,
                             ranks,
                             by_columns ? copy : section.split});
      ranks += rank;
    }
  }
  if (ranks == 0) {
    return std::nullopt;
  }
  down.shape = {round_up(ranks, kLoraRankMultiple), inputs};
  up.shape = {base.shape.front(), down.shape.front()};
  Parameter& first = context.parameters.add(std::move(down));
  Parameter& second = context.parameters.add(std::move(up));
  return Lora(first, second, context.lora.alpha / static_cast<double>(rank), context.numerics);
}

Tensor Lora::reduce(const Tensor& x) const {
  return scaled(ops::project(x, down_->value(), {}, numerics_));
}

Tensor Lora::expand(const Tensor& low, const Tensor& base_output) const {
  return ops::project(low, up_->value(), base_output, numerics_);
}

Tensor Lora::backward(const Tensor& x, const Tensor& low, const Tensor& d_out,
                      const Tensor& d_x) const {
  const Tensor whole = at::zeros_like(up_->grad());
  ops::accumulate_weight_grad(whole, d_out, low);
  for (const Section& section : up_->spec().sections) {
    section.place().of(up_->grad()).add_(section.place().of(whole));
  }
  const Tensor d_low = scaled(ops::project_back(d_out, up_->value()));
  ops::accumulate_weight_grad(down_->grad(), d_low, x);
  return ops::project_back(d_low, down_->value(), d_x);
}

Tensor Lora::merged_with(const Tensor& base) const {
  return at::addmm(base, up_->value(), down_->value(), /*beta=*/1, scale_);
}

void Lora::backward_from_merged(const Tensor& d_merged) const {
  up_->grad().addmm_(d_merged, widen(down_->value()).t(), /*beta=*/1, scale_);
  down_->grad().addmm_(widen(up_->value()).t(), d_merged, /*beta=*/1, scale_);
}

}  // namespace inphase
