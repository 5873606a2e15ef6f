#include "ops/quantised.h"

#include "ops/dispatch.h"
#include "ops/gemm.h"
#include "ops/rounding.h"

namespace inphase::ops {
namespace {

using Format = Quantisation::Format;

/// Applies `round` to chunks of rows that are aligned to the quantisation blocks.
template <typename Round>
void round_into(const Tensor& rounded, const Tensor& matrix, const Round& round) {
  const int64_t step = rows_to_round_at_once(matrix.size(1));
  for (int64_t first = 0; first < matrix.size(0); first += step) {
    rounded.slice(0, first, first + step).copy_(round(matrix.slice(0, first, first + step)));
  }
}

}  // namespace

Tensor Quantisation::round_activation(const Tensor& x, int64_t dim) const {
  if (format == Format::kFp8) {
    say_once(
        "FP8 is emulated wherever Hopper's tensor cores cannot be used: "
        "the same rounding, but no gain in speed");
    return round_in_runs(x, dim, kFp8Block);
  }
  if (format == Format::kMxFp8) {
    say_once("MXFP8 is emulated: the same rounding, but no gain in speed");
    return round_in_runs(x, dim, kMxBlock);
  }
  return x;
}

bool has_fp8_cores(at::TensorOptions options) {
  if constexpr (kCudaBuilt) {
    return options.device().is_cuda() && options.dtype() == at::kBFloat16 && cuda::has_fp8_cores();
  }
  return false;
}

void QuantisedWeight::refresh() {
  if (packed.defined()) {
    rounded = quantisation.emulated ? Rounded()
                                    : Rounded{packed.codes.view(at::kFloat8_e4m3fn), packed.scales};
    return;
  }
  if (quantisation.format == Format::kNone) {
    rounded = {exact};
    return;
  }
  if constexpr (kCudaBuilt) {
    if (!quantisation.emulated) {
      cuda::refresh(*this);
      return;
    }
  }
  if (!rounded.values.defined()) {
    rounded.values = at::empty_like(exact);
  }
  round_into(rounded.values, exact, [&](const Tensor& rows) {
    if (quantisation.format == Format::kInt4) {
      return Int4Matrix(rows, quantisation.int4_group).values();
    }
    return quantisation.format == Format::kFp8 ? round_in_squares(rows)
                                               : round_in_runs(rows, 1, kMxBlock);
  });
}

Tensor QuantisedWeight::for_backward() const {
  if (quantisation.format != Format::kMxFp8) {
    return packed.defined() ? packed.unpack() : rounded.values;
  }
  Tensor by_columns = at::empty_like(exact);
  round_into(by_columns, exact,
             [](const Tensor& rows) { return round_in_runs(rows, 0, kMxBlock); });
  return by_columns;
}

Projection project(const Tensor& x, const QuantisedWeight& weight, const Tensor& residual,
                   Numerics numerics, bool keep_input) {
  const at::NoGradGuard no_grad;
  if constexpr (kCudaBuilt) {
    if (!weight.quantisation.emulated) {
      return cuda::project(x, weight, residual, keep_input);
    }
  }
  const Tensor rounded_x = weight.quantisation.round_activation(x, 1);
  return {weight.packed.defined() ? project(rounded_x, weight.packed, residual, numerics)
                                  : project(rounded_x, weight.rounded.values, residual, numerics),
          {keep_input ? x : Tensor()}};
}

Tensor project_back(const Tensor& d_out, const QuantisedWeight& weight, const Rounded& input,
                    const Tensor& grad) {
  const Quantisation& quantisation = weight.quantisation;
  if constexpr (kCudaBuilt) {
    if (!quantisation.emulated) {
      return cuda::project_back(d_out, weight, input, grad);
    }
  }
  const auto input_grad = [&] {
    return project_back(quantisation.round_activation(d_out, 1), weight.for_backward());
  };
  if (!quantisation.rounds_activations()) {
    return with_weight_grad(grad, d_out, input.values, input_grad);
  }
  // In turn, so that only one GEMM's rounded operands are in memory.
  if (grad.defined()) {
    accumulate_weight_grad(grad, quantisation.round_activation(d_out, 0),
                           quantisation.round_activation(input.values, 0));
  }
  return input_grad();
}

}  // namespace inphase::ops
