#include "ops/fused_gemms.h"

#include "kernels/fused_gemm.h"
#include "ops/cuda/views.h"

namespace inphase::ops::cuda {
namespace {

kernels::Factors describe(const Tensor& x, const Tensor& weight) {
  return {input(x), input(weight), x.size(0), narrow_int(x.size(1)), narrow_int(weight.size(0))};
}

}  // namespace

bool has_fused_gemms() {
  return kernels::use_hopper_kernels();
}

/// With few waves of tiles, the idle SMs of the last wave cost more than the fusion saves.
bool swiglu_fills_the_card(const Tensor& x, const Tensor& weight) {
  constexpr int64_t kPatchValues = int64_t{128} * 256;
  constexpr int64_t kLeastRounds = 4;
  return weight.size(0) / 2 % kernels::kGatedColumns == 0 && x.size(0) >= 1024 &&
         x.size(0) * weight.size(0) >=
             kLeastRounds * kernels::multiprocessor_count() * kPatchValues;
}

LogitGrads project_to_logit_grads(const Tensor& x, const Tensor& weight, const Tensor& targets,
                                  Distribution distribution) {
  const at::NoGradGuard no_grad;
  const int64_t rows = x.size(0);
  const auto per_row = [&] { return empty(x, {rows}, at::kFloat); };
  const Tensor levels = weight.index_select(0, targets).mul_(x).sum(1, false, at::kFloat);
  const Tensor again = at::zeros({1}, targets.options());
  const Tensor target_logits = per_row();
  const Tensor partial_sums =
      empty(x, {ceil_div(weight.size(0), kernels::kLogitGradColumns), rows, 4}, at::kFloat);
  LogitGrads result = {empty(x, {rows, weight.size(0)}), {{per_row(), per_row()}, per_row()}};
  kernels::logit_grad_gemm({.factors = describe(x, weight),
                            .inverse_temperature = distribution.inverse_temperature(),
                            .targets = pointer<int32_t>(targets),
                            .levels = pointer(levels),
                            .again = pointer<int32_t>(again),
                            .target_logits = pointer(target_logits),
                            .partial_sums = pointer(partial_sums),
                            .logit_grads = output(result.values),
                            .grad_factors = pointer(result.logit_grads.factors),
                            .logprobs = pointer(result.logit_grads.scores.logprobs),
                            .entropy = pointer(result.logit_grads.scores.entropy)},
                           stream());
  return result;
}

SwigluResult project_swiglu(const Tensor& x, const Tensor& weight, bool keep_gate_up) {
  SwigluResult product = {keep_gate_up ? empty(x, {x.size(0), weight.size(0)}) : Tensor(),
                          empty(x, {x.size(0), weight.size(0) / 2})};
  kernels::swiglu_gemm(describe(x, weight), output(product.gate_up), output(product.result),
                       stream());
  return product;
}

Tensor project_back_through_swiglu(const Tensor& d_out, const Tensor& down, const Tensor& gate_up) {
  Tensor d_gate_up = at::empty_like(gate_up);
  kernels::swiglu_backward_gemm({input(d_out), input(down), d_out.size(0), narrow_int(down.size(0)),
                                 narrow_int(down.size(1))},
                                input(gate_up), output(d_gate_up), stream());
  return d_gate_up;
}

}  // namespace inphase::ops::cuda
