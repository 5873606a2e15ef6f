#include "ops/fused_products.h"

#include "kernels/fused_product.h"
#include "ops/cuda/views.h"

namespace inphase::ops::cuda {
namespace {

kernels::Factors describe(const Tensor& x, const Tensor& weight) {
  return {input(x), input(weight), x.size(0), narrow_int(x.size(1)), narrow_int(weight.size(0))};
}

}  // namespace

bool has_fused_products() {
  return kernels::use_hopper_kernels();
}

/// With few rounds of patches, the last one's idle blocks cost more than the fusion saves.
bool swiglu_fills_the_card(const Tensor& x, const Tensor& weight) {
  constexpr int64_t kPatchValues = int64_t{128} * 256;
  constexpr int64_t kLeastRounds = 4;
  return weight.size(0) / 2 % kernels::kGatedColumns == 0 && x.size(0) >= 1024 &&
         x.size(0) * weight.size(0) >=
             kLeastRounds * kernels::multiprocessor_count() * kPatchValues;
}

SlopedLogits project_to_slopes(const Tensor& x, const Tensor& weight, const Tensor& targets,
                               Distribution distribution) {
  const at::NoGradGuard no_grad;
  const int64_t rows = x.size(0);
  const auto per_row = [&] { return empty(x, {rows}, at::kFloat); };
  const Tensor levels = weight.index_select(0, targets).mul_(x).sum(1, false, at::kFloat);
  const Tensor again = at::zeros({1}, targets.options());
  const Tensor target_logits = per_row();
  const Tensor partial_sums =
      empty(x, {ceil_div(weight.size(0), kernels::kSlopeColumns), rows, 4}, at::kFloat);
  SlopedLogits result = {empty(x, {rows, weight.size(0)}), {{per_row(), per_row()}, per_row()}};
  kernels::slope_product({.factors = describe(x, weight),
                          .inverse_temperature = distribution.inverse_temperature(),
                          .targets = pointer<int32_t>(targets),
                          .levels = pointer(levels),
                          .again = pointer<int32_t>(again),
                          .target_logits = pointer(target_logits),
                          .partial_sums = pointer(partial_sums),
                          .slopes = output(result.values),
                          .slope_factors = pointer(result.slopes.factors),
                          .logprobs = pointer(result.slopes.scores.logprobs),
                          .entropy = pointer(result.slopes.scores.entropy)},
                         stream());
  return result;
}

GatedProduct project_swiglu(const Tensor& x, const Tensor& weight, bool keep_product) {
  GatedProduct product = {keep_product ? empty(x, {x.size(0), weight.size(0)}) : Tensor(),
                          empty(x, {x.size(0), weight.size(0) / 2})};
  kernels::swiglu_product(describe(x, weight), output(product.gate_up), output(product.result),
                          stream());
  return product;
}

}  // namespace inphase::ops::cuda
