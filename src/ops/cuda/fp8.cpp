// Hopper's FP8 GEMMs need K-major operands, so the backward GEMMs take transposed copies.

#include "ops/cuda/fp8.h"

#include "kernels/fp8.h"
#include "ops/cuda/expert_views.h"
#include "ops/quantised_experts.h"

namespace inphase::ops::cuda {
namespace {

using kernels::kFp8Block;

// cuBLASLt needs the rows, and each row of 128x128 scales, padded to this multiple.
constexpr int64_t kMultiple = 4;

Rounded allocate(const Tensor& like, int64_t rows, int64_t columns, Fp8Blocks blocks) {
  rows = round_up(rows, kMultiple);
  const int64_t across = ceil_div(columns, kFp8Block);
  const Tensor scales =
      blocks == Fp8Blocks::k1x128
          ? empty(like, {across, rows}, at::kFloat)
          : empty(like, {ceil_div(rows, kFp8Block), round_up(across, kMultiple)}, at::kFloat);
  return {empty(like, {rows, across * kFp8Block}, at::kFloat8_e4m3fn), scales};
}

Rounded room_for(const Tensor& x, Fp8Blocks blocks) {
  return allocate(x, x.size(0), x.size(1), blocks);
}

Rounded room_for_transposed(const Tensor& x, Fp8Blocks blocks) {
  return allocate(x, x.size(1), x.size(0), blocks);
}

kernels::Fp8Rows describe(const Rounded& matrix, Fp8Blocks blocks) {
  if (!matrix.values.defined()) {
    return {};
  }
  const bool runs = blocks == Fp8Blocks::k1x128;
  return {
      .values = static_cast<uint8_t*>(matrix.values.data_ptr()),
      .stride = matrix.values.stride(0),
      .rows = narrow_int(matrix.values.size(0)),
      .scales = pointer(matrix.scales),
      .row_step = runs ? 1 : matrix.scales.stride(0),
      .block_step = runs ? matrix.scales.stride(0) : 1,
  };
}

void round_into(const Tensor& x, Fp8Blocks blocks, const Rounded& plain, const Rounded& transposed,
                const Tensor& gate = {}) {
  kernels::round_to_fp8(
      {input(x), narrow_int(x.size(0)), narrow_int(x.size(1)), blocks == Fp8Blocks::k128x128,
       describe(plain, blocks), describe(transposed, blocks), input(gate)},
      stream());
}

/// x * weight' + residual, trimmed to the `rows` rows that are not padding.
Tensor times_weight(const Rounded& x, int64_t rows, const Rounded& weight, const Tensor& residual) {
  const Tensor padded = empty(x.values, {x.values.size(0), weight.values.size(0)}, at::kBFloat16);
  const bool adds_inside = padded.size(0) == rows;
  multiply_fp8(padded, x, weight, Fp8Blocks::k128x128, adds_inside ? residual : Tensor());
  Tensor out = padded.resize_({rows, padded.size(1)});
  return residual.defined() && !adds_inside ? out.add_(residual) : out;
}

/// `weight` has the experts' matrices one below the other, or `side_by_side`.
Tensor times_experts(const TokenCopies& copies, const CopyRows& x, const Rounded& weight,
                     bool side_by_side) {
  const int64_t rows = weight.values.size(0) * (side_by_side ? copies.experts() : 1);
  const kernels::ExpertLayer layer = layer_of(copies, rows, x.rows.size(1));
  Tensor out = empty(x.rows, {layer.copies, layer.outputs});
  if (layer.copies == 0) {
    return out;
  }
  const Rounded left = round_runs_to_fp8(x.rows);
  kernels::project_by_expert({layer,
                              rows_of(copies, {left.values.view(at::kBFloat16), x.by_token}),
                              {pointer(left.scales), left.scales.stride(0)},
                              input(weight.values.view(at::kBFloat16)),
                              {pointer(weight.scales), weight.scales.stride(0)},
                              side_by_side},
                             output(out), stream());
  return out;
}

}  // namespace

Rounded round_runs_to_fp8(const Tensor& x, const Tensor& gate) {
  Rounded rounded = room_for(x, Fp8Blocks::k1x128);
  round_into(x, Fp8Blocks::k1x128, rounded, {}, gate);
  return rounded;
}

Rounded transposed_in_fp8(const QuantisedWeight& weight) {
  const Tensor values = weight.widened();
  Rounded transposed = room_for_transposed(values, Fp8Blocks::k128x128);
  round_into(values, Fp8Blocks::k128x128, {}, transposed);
  return transposed;
}

bool has_fp8_cores() {
  return kernels::use_hopper_kernels();
}

void refresh(QuantisedWeight& weight) {
  if (!weight.rounded.values.defined()) {
    weight.rounded = room_for(weight.exact, Fp8Blocks::k128x128);
  }
  round_into(weight.exact, Fp8Blocks::k128x128, weight.rounded, {});
}

Projection project(const Tensor& x, const QuantisedWeight& weight, const Tensor& residual,
                   bool keep_input) {
  const Rounded plain = room_for(x, Fp8Blocks::k1x128);
  const Rounded transposed = keep_input ? room_for_transposed(x, Fp8Blocks::k1x128) : Rounded();
  round_into(x, Fp8Blocks::k1x128, plain, transposed);
  return {times_weight(plain, x.size(0), weight.rounded, residual), transposed};
}

Tensor project_back(const Tensor& d_out, const QuantisedWeight& weight, const Rounded& input,
                    const Tensor& grad) {
  const Rounded plain = room_for(d_out, Fp8Blocks::k1x128);
  const Rounded transposed =
      grad.defined() ? room_for_transposed(d_out, Fp8Blocks::k1x128) : Rounded();
  round_into(d_out, Fp8Blocks::k1x128, plain, transposed);
  if (grad.defined()) {
    multiply_fp8(grad, transposed, input, Fp8Blocks::k1x128, grad);
  }
  return times_weight(plain, d_out.size(0), transposed_in_fp8(weight), {});
}

Tensor project_by_expert(const TokenCopies& copies, const CopyRows& x,
                         const QuantisedWeight& weight) {
  return times_experts(copies, x, weight.rounded, /*side_by_side=*/false);
}

Tensor project_back_by_expert(const TokenCopies& copies, const CopyRows& d_out,
                              const QuantisedWeight& weight) {
  return times_experts(copies, d_out, transposed_in_fp8(weight), /*side_by_side=*/true);
}

}  // namespace inphase::ops::cuda
