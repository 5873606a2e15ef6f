#include "ops/skinny_gemm.h"

#include "kernels/fp8.h"
#include "kernels/moe_step.h"
#include "kernels/skinny_gemm.h"
#include "ops/cuda/fp8.h"
#include "ops/cuda/packed_views.h"

namespace inphase::ops::cuda {
namespace {

bool suits_kernel(const Tensor& x, int64_t most_rows) {
  return x.is_cuda() && x.scalar_type() == at::kBFloat16 && x.size(0) <= most_rows &&
         x.size(1) % 8 == 0 && kernels::use_hopper_kernels();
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

/// The GEMM of x and a weight, with no options yet.
kernels::SkinnyGemm product_of(const Rounded& x, const Rounded& weight) {
  return {.main = factors_of(x.values, weight.values),
          .rows = narrow_int(x.values.size(0)),
          .weight_rows = narrow_int(weight.values.size(0)),
          .scales = {scales_of(x), scales_of(weight)}};
}

/// Of its packed rows.
kernels::SkinnyGemm product_of(const Tensor& x, const PackedMatrix& weight) {
  return {.main = {bytes_of(x), bytes_of(weight.codes), narrow_int(x.size(1) * x.element_size())},
          .rows = narrow_int(x.size(0)),
          .weight_rows = narrow_int(weight.packing.rows),
          .packed = weight_of(weight)};
}

Tensor empty_result(const Tensor& x, int64_t weight_rows, const SkinnyOptions& options) {
  return empty(x, {x.size(0), weight_rows / (options.swiglu ? 2 : 1)},
               options.wide ? at::kFloat : at::kBFloat16);
}

/// Fills the result's columns from `first` on, for a part of a weight that begins at that row.
void run(kernels::SkinnyGemm op, const SkinnyOptions& options, const Tensor& result,
         int64_t first) {
  const auto own = [&](const Tensor& whole, int64_t dim) {
    return whole.defined() ? whole.slice(dim, first, first + op.weight_rows) : whole;
  };
  op.adapter = factors_of(options.adapter_x, own(options.adapter_weight, 0));
  op.in_order = options.numerics == Numerics::kExact;
  op.norm_of_x = finish_norm(options.finished_norm);
  op.swiglu = options.swiglu;
  op.residual = input(own(options.residual, 1));
  if (options.wide) {
    op.wide_out = {pointer(result) + first, result.stride(0)};
  } else {
    op.out = output(own(result, 1));
  }
  if (options.begun_norm != nullptr) {
    op.norm_of_out = begin_norm(*options.begun_norm, result, kernels::skinny_norm_parts(op));
  }
  kernels::skinny_gemm(op, stream());
}

}  // namespace

bool is_skinny(const Tensor& x, const Tensor& weight) {
  return suits_kernel(x, kernels::kSkinnyRows) && weight.size(0) % 8 == 0;
}

bool is_skinny(const Tensor& x, const PackedMatrix& weight) {
  return is_skinny(x, weight.codes) && weight.rows() % 8 == 0 &&
         kernels::skinny_takes(weight_of(weight));
}

Tensor skinny_gemm(const Tensor& x, const Rounded& weight, const SkinnyOptions& options) {
  const Rounded left =
      weight.scales.defined() ? round_runs_to_fp8(x, options.gate_of_x) : Rounded{x};
  Tensor out = empty_result(x, weight.values.size(0), options);
  run(product_of(left, weight), options, out, 0);
  return out;
}

Tensor skinny_gemm(const Tensor& x, const PackedMatrix& weight, const SkinnyOptions& options) {
  const bool has_plain_rows = weight.plain_rows.size(0) > 0;
  TORCH_CHECK(options.numerics == Numerics::kFast &&
                  !(has_plain_rows && (options.swiglu || options.begun_norm != nullptr)),
              "the skinny GEMM of a packed weight lacks these options");
  Tensor out = empty_result(x, weight.rows(), options);
  run(product_of(x, weight), options, out, 0);
  if (has_plain_rows) {
    run(product_of({x}, {weight.plain_rows}), options, out, weight.packing.rows);
  }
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
      weights_(std::move(weights)) {
  if (!rounds_activations()) {
    inner_ = project(x, weights_.gate_up, /*is_first=*/true);
    return;
  }
  const int rows = narrow_int(x.size(0));
  const Tensor rounded = at::empty_like(x);
  kernels::emulate_fp8({input(x), rows, narrow_int(x.size(1))}, output(rounded), stream());
  inner_ = project(rounded, weights_.gate_up, /*is_first=*/true);
  // Training weighs a copy before it rounds it, and the other order would round otherwise.
  kernels::emulate_fp8(
      {input(inner_), rows, narrow_int(inner_.size(1)), pointer<int64_t>(routes_.choices),
       pointer(routes_.weights), narrow_int(routes_.choices.size(1))},
      output(inner_), stream());
}

Tensor SkinnyExperts::project(const Tensor& x, const QuantisedWeight& weight, bool is_first) const {
  const Tensor& choices = routes_.choices;
  kernels::SkinnyGemm op =
      weight.packed.defined() ? product_of(x, weight.packed) : product_of({x}, weight.rounded);
  op.rows = narrow_int(choices.size(0));
  op.weight_rows /= narrow_int(weights_.experts);
  op.experts = {pointer<int64_t>(choices), narrow_int(choices.size(1)),
                narrow_int(weights_.experts)};
  Tensor out = is_first ? empty(x, {choices.numel() * choices.size(0), op.weight_rows / 2})
                        : empty(x, {choices.numel(), op.weight_rows});
  run(op, {.swiglu = is_first}, out, 0);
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
                        .weights = rounds_activations() ? nullptr : pointer(routes_.weights),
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
