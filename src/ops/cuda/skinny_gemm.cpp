#include "ops/skinny_gemm.h"

#include "kernels/moe_step.h"
#include "kernels/skinny_gemm.h"
#include "ops/cuda/fp8.h"
#include "ops/cuda/views.h"

namespace inphase::ops::cuda {
namespace {

bool suits_kernel(const Tensor& x, int64_t most_rows) {
  return x.is_cuda() && x.scalar_type() == at::kBFloat16 && x.size(0) <= most_rows &&
         x.size(1) % 8 == 0 && kernels::use_hopper_kernels();
}

kernels::Rows<const uint8_t> bytes_of(const Tensor& matrix) {
  TORCH_CHECK(has_aligned_rows(matrix), "a kernel was given unaligned rows");
  return {static_cast<const uint8_t*>(matrix.const_data_ptr()),
          matrix.stride(0) * matrix.element_size()};
}

kernels::SkinnyFactors factors_of(const Tensor& x, const Tensor& weight) {
  if (!weight.defined()) {
    return {};
  }
  return {bytes_of(x), bytes_of(weight), narrow_int(weight.size(1) * weight.element_size())};
}

kernels::Rows<const float> scales_of(const Rounded& matrix) {
  return {pointer(matrix.scales), matrix.scales.defined() ? matrix.scales.stride(0) : 0};
}

/// Makes room for what the kernel that writes `out` leaves of a norm.
kernels::NormStart begin_norm(SplitNorm& norm, const Tensor& out, int parts) {
  norm.weighted = at::empty_like(out);
  norm.squares =
      empty(out, {parts, kernels::skinny_padded_rows(narrow_int(out.size(0)))}, at::kFloat);
  return {pointer(norm.weight),
          norm.options.weight_offset,
          output(norm.weighted),
          {pointer(norm.squares), norm.squares.stride(0)}};
}

kernels::NormFinish finish_norm(const SplitNorm* norm) {
  if (norm == nullptr) {
    return {};
  }
  return {pointer(norm->squares), narrow_int(norm->squares.size(0)),
          1.0F / static_cast<float>(norm->weight.size(0)), norm->options.eps};
}

}  // namespace

bool is_skinny(const Tensor& x, const Tensor& weight) {
  return suits_kernel(x, kernels::kSkinnyRows) && weight.size(0) % 8 == 0;
}

Tensor skinny_gemm(const Tensor& x, const Rounded& weight, const SkinnyOptions& options) {
  const Rounded left = weight.scales.defined() ? round_runs_to_fp8(x) : Rounded{x};
  Tensor out = empty(x, {x.size(0), weight.values.size(0) / (options.swiglu ? 2 : 1)},
                     options.wide ? at::kFloat : at::kBFloat16);
  kernels::SkinnyGemm op = {
      .main = factors_of(left.values, weight.values),
      .adapter = factors_of(options.adapter_x, options.adapter_weight),
      .rows = narrow_int(x.size(0)),
      .weight_rows = narrow_int(weight.values.size(0)),
      .scales = {scales_of(left), scales_of(weight)},
      .in_order = options.numerics == Numerics::kExact,
      .norm_of_x = finish_norm(options.finished_norm),
      .swiglu = options.swiglu,
      .residual = input(options.residual),
  };
  if (options.wide) {
    op.wide_out = {pointer(out), out.stride(0)};
  } else {
    op.out = output(out);
  }
  if (options.begun_norm != nullptr) {
    op.norm_of_out = begin_norm(*options.begun_norm, out, kernels::skinny_norm_parts(op));
  }
  kernels::skinny_gemm(op, stream());
  return out;
}

bool has_top_k_kernel(const Tensor& logits, int64_t per_token, Numerics numerics) {
  return numerics == Numerics::kFast && logits.is_cuda() &&
         logits.size(1) <= kernels::kMostTopKExperts && per_token <= kernels::kMostTopKChoices;
}

TopK route_top_k(const Tensor& logits, int64_t per_token, bool normalise, double scale,
                 const Tensor& selection_bias) {
  TopK routes = {empty(logits, {logits.size(0), per_token}, at::kLong),
                 empty(logits, {logits.size(0), per_token})};
  kernels::route_top_k({.logits = pointer(logits),
                        .rows = narrow_int(logits.size(0)),
                        .experts = narrow_int(logits.size(1)),
                        .per_token = narrow_int(per_token),
                        .selection_bias = pointer(selection_bias),
                        .normalise = normalise,
                        .scale = static_cast<float>(scale),
                        .choices = pointer<int64_t>(routes.choices),
                        .weights = pointer(routes.weights)},
                       stream());
  return routes;
}

bool SkinnyExperts::takes(const Tensor& x, Numerics numerics) {
  return numerics == Numerics::kFast && suits_kernel(x, kernels::kSkinnyTokens);
}

SkinnyExperts::SkinnyExperts(const Tensor& x, TopK routes, Weights weights)
    : routes_{routes.choices.contiguous(), std::move(routes.weights)},
      weights_(std::move(weights)),
      inner_(project(x, weights_.gate_up, /*is_first=*/true)) {}

Tensor SkinnyExperts::project(const Tensor& x, const Tensor& weight, bool is_first) const {
  const Tensor& choices = routes_.choices;
  const int64_t outputs = weight.size(0) / weights_.experts;
  Tensor out = is_first ? empty(x, {choices.numel() * choices.size(0), outputs / 2})
                        : empty(x, {choices.numel(), outputs});
  kernels::skinny_gemm({.main = factors_of(x, weight),
                        .rows = narrow_int(choices.size(0)),
                        .weight_rows = narrow_int(outputs),
                        .experts = {pointer<int64_t>(choices), narrow_int(choices.size(1)),
                                    narrow_int(weights_.experts)},
                        .swiglu = is_first,
                        .out = output(out)},
                       stream());
  return out;
}

Tensor SkinnyExperts::finish(const Tensor& residual, const Tensor& shared,
                             const Tensor& shared_gate, SplitNorm* begun_norm) const {
  const Tensor copies = project(inner_, weights_.down, /*is_first=*/false);
  Tensor sums = empty(copies, {routes_.choices.size(0), copies.size(1)});
  const int width = narrow_int(sums.size(1));
  const kernels::NormStart norm =
      begun_norm != nullptr ? begin_norm(*begun_norm, sums, kernels::expert_sum_norm_parts(width))
                            : kernels::NormStart{};
  kernels::sum_experts({.copies = input(copies),
                        .weights = pointer(routes_.weights),
                        .residual = input(residual),
                        .shared = input(shared),
                        .shared_gate = input(shared_gate),
                        .rows = narrow_int(sums.size(0)),
                        .per_token = narrow_int(routes_.choices.size(1)),
                        .width = width,
                        .norm = norm},
                       output(sums), stream());
  return sums;
}

}  // namespace inphase::ops::cuda
