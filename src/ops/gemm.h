#pragma once

#include <functional>

#include "core/types.h"
#include "ops/numerics.h"

// The GEMMs of a linear layer. None records a gradient.
namespace inphase::ops {

/// x [rows, in] times weight [out, in] transposed, plus `residual` [rows, out] if it is defined.
Tensor project(const Tensor& x, const Tensor& weight, const Tensor& residual, Numerics numerics);

/// Like `project`, but the result is float32 whatever the inputs' dtype.
Tensor project_wide(const Tensor& x, const Tensor& weight, Numerics numerics);

/// The gradient of `project` for x, plus `addend` if that is defined.
Tensor project_back(const Tensor& d_out, const Tensor& weight, const Tensor& addend = {});

/// Adds the gradient of `project` for the weight to the float32 `grad`, without rounding it first.
void accumulate_weight_grad(const Tensor& grad, const Tensor& d_out, const Tensor& x);

/// `accumulate_weight_grad` if `grad` is defined, and `input_grad`, whose result it returns. That
/// must neither use `grad` nor write to `d_out` or `x`, since a GPU may run both at once.
Tensor with_weight_grad(const Tensor& grad, const Tensor& d_out, const Tensor& x,
                        const std::function<Tensor()>& input_grad);

/// x [rows, groups, in] times weights [groups, out, in], as one strided batched GEMM that writes
/// [rows, groups, out] densely. Either may be a strided view.
Tensor project_groups(const Tensor& x, const Tensor& weights);
void accumulate_group_grads(const Tensor& grad, const Tensor& d_out, const Tensor& x);

namespace cuda {
Tensor project_wide(const Tensor& x, const Tensor& weight, Numerics numerics);
Tensor project(const Tensor& x, const Tensor& weight, const Tensor& residual, Numerics numerics);
Tensor project_back(const Tensor& d_out, const Tensor& weight, const Tensor& addend);
void accumulate_weight_grad(const Tensor& grad, const Tensor& d_out, const Tensor& x);
Tensor with_weight_grad(const Tensor& grad, const Tensor& d_out, const Tensor& x,
                        const std::function<Tensor()>& input_grad);
}  // namespace cuda

}  // namespace inphase::ops
