// RMSNorm, SwiGLU and AdamW on their kernels.

#include "core/autograd.h"
#include "core/error.h"
#include "kernels/adamw.h"
#include "kernels/norm.h"
#include "kernels/scaled_glu.h"
#include "ops/adamw.h"
#include "ops/cuda/views.h"
#include "ops/norm.h"
#include "ops/swiglu.h"

namespace inphase::ops::cuda {
namespace {

kernels::RmsNorm describe_norm(const Tensor& x, const Tensor& weight, NormOptions options) {
  return {input(x),    pointer(weight),       x.size(0),     narrow_int(x.size(1) / options.groups),
          options.eps, options.weight_offset, options.groups};
}

kernels::SwiGlu describe_swiglu(const Tensor& gate_up) {
  return {input(gate_up), gate_up.size(0), narrow_int(gate_up.size(1) / 2)};
}

}  // namespace

NormResult rms_norm(const Tensor& x, const Tensor& weight, NormOptions options) {
  const Tensor rows = with_aligned_rows(x);
  const NormResult result = {empty(rows, rows.sizes()), rows.detach()};
  kernels::rms_norm_forward(describe_norm(rows, weight, options), output(result.normed), stream());
  if (!needs_backward({rows, weight})) {
    return result;
  }
  record_backward(
      "RmsNorm", {rows, weight}, {result.normed, result.residual}, [=](const Tensors& grads) {
        const Tensor d_normed = with_aligned_rows(grads[0]);
        const Tensor d_residual = grads[1].defined() ? with_aligned_rows(grads[1]) : Tensor();
        const int parts =
            partial_sums(rows.size(0), std::clamp<int64_t>(8192 / rows.size(1), 1, 16));
        const Tensor d_x = empty(rows, rows.sizes());
        const Tensor d_weight = empty(weight, {parts, rows.size(1)});
        kernels::rms_norm_backward(describe_norm(rows, weight, options), input(d_normed),
                                   input(d_residual), output(d_x), pointer(d_weight), parts,
                                   stream());
        return Tensors{d_x, sum_parts(d_weight)};
      });
  return result;
}

Tensor swiglu(const Tensor& gate_up) {
  Tensor result = empty(gate_up, {gate_up.size(0), gate_up.size(1) / 2});
  kernels::swiglu_forward(describe_swiglu(gate_up), output(result), stream());
  if (needs_backward({gate_up})) {
    record_backward("SwiGlu", {gate_up}, {result}, [gate_up](const Tensors& grads) {
      const Tensor d_result = with_aligned_rows(grads[0]);
      const Tensor d_gate_up = empty(gate_up, gate_up.sizes());
      kernels::swiglu_backward(describe_swiglu(gate_up), input(d_result), output(d_gate_up),
                               stream());
      return Tensors{d_gate_up};
    });
  }
  return result;
}

Tensor scaled_glu(const Tensor& gate_up, const Tensor& factors, Glu glu) {
  const auto describe = [=] {
    return kernels::ScaledGlu{describe_swiglu(gate_up), pointer(factors), glu};
  };
  Tensor result = empty(gate_up, {gate_up.size(0), gate_up.size(1) / 2});
  kernels::scaled_glu_forward(describe(), output(result), stream());
  if (needs_backward({gate_up, factors})) {
    record_backward("ScaledGlu", {gate_up, factors}, {result}, [=](const Tensors& grads) {
      const Tensor d_result = with_aligned_rows(grads[0]);
      const Tensor d_gate_up = empty(gate_up, gate_up.sizes());
      const Tensor d_factors = factors.defined() ? at::empty_like(factors) : Tensor();
      kernels::scaled_glu_backward(describe(), input(d_result), output(d_gate_up),
                                   pointer(d_factors), stream());
      return Tensors{d_gate_up, d_factors};
    });
  }
  return result;
}

void adamw_update(const MasterWeights& weights, const Moments& moments, const Tensor& grad,
                  const kernels::AdamWStep& step) {
  TORCH_CHECK(weights.low_bits.defined() || weights.value.scalar_type() == at::kFloat,
              "these weights were not loaded as trainable");
  const kernels::AdamWTensors tensors = {
      .weights = weights.value.data_ptr(),
      .low_bits = pointer<int16_t>(weights.low_bits),
      .mean = moments.mean.data_ptr(),
      .square = moments.square.data_ptr(),
      .bf16_moments = moments.mean.scalar_type() == at::kBFloat16,
      .grad = pointer(grad),
      .count = grad.numel(),
  };
  kernels::adamw_update(tensors, step, stream());
}

}  // namespace inphase::ops::cuda
