// RMSNorm, gating, activations and AdamW on the CPU's kernels.

#include <cmath>

#include "core/autograd.h"
#include "ops/cpu/ops.h"
#include "ops/cpu/views.h"

namespace inphase::ops::cpu {
namespace {

RmsNorm describe_norm(const Tensor& x, const Tensor& weight, NormOptions options,
                      const Tensor& out = {}) {
  return {row_shape(x), view(x), pointer(weight), options.weight_offset, options.eps, view(out)};
}

Tensor gate_forward(const Tensor& x, const Tensor& gate, Activation activation) {
  Tensor out = empty_floats(x.sizes());
  launch_rows(Gate{row_shape(x), activation, view(gate), view(x), view(out)}, row_shape(x));
  return out;
}

void gate_backward(const Tensor& x, const Tensor& gate, Activation activation, const Tensor& grad,
                   const Tensor& d_x, const Tensor& d_gate) {
  const Tensor d_out = as_floats(grad);
  const Gate forward = {row_shape(x), activation, view(gate), view(x)};
  launch_rows(GateBackward{forward, view(d_out), view(d_gate), view(d_x)}, forward.shape);
}

/// A scalar loop, because ATen's activations round differently in a vectorised body and its tail.
Tensor map_elements(const Tensor& x, float (*function)(float)) {
  Tensor out = empty_floats(x.sizes()).copy_(x.detach());
  for (float& element : std::span(pointer(out), out.numel())) {
    element = function(element);
  }
  return out;
}

}  // namespace

Tensor rms_norm(const Tensor& x, const Tensor& weight, NormOptions options) {
  const Tensor wide = as_floats(x.detach());
  const Tensor scales = as_floats(weight.detach());
  Tensor out = empty_floats(x.sizes());
  launch_rows(describe_norm(wide, scales, options, out), row_shape(x));
  if (needs_backward({x, weight})) {
    record_backward("RmsNorm", {x, weight}, {out}, [wide, scales, options](const Tensors& grads) {
      const RmsNorm forward = describe_norm(wide, scales, options);
      const Tensor d_out = as_floats(grads[0]);
      const Tensor d_x = empty_floats(wide.sizes());
      const Tensor d_weight = zero_floats({task_count(forward.shape), forward.shape.width});
      launch_rows(RmsNormBackward{forward, view(d_out), view(d_x), view(d_weight)}, forward.shape);
      return Tensors{d_x, d_weight.sum(0)};
    });
  }
  return out;
}

Tensor gated(const Tensor& x, const Tensor& gate, Activation activation) {
  const Tensor wide_x = as_floats(x.detach());
  const Tensor wide_gate = as_floats(gate.detach());
  Tensor out = gate_forward(wide_x, wide_gate, activation);
  if (needs_backward({x, gate})) {
    record_backward("Gate", {x, gate}, {out}, [=](const Tensors& grads) {
      Tensors results = {empty_floats(wide_x.sizes()), empty_floats(wide_x.sizes())};
      gate_backward(wide_x, wide_gate, activation, grads[0], results[0], results[1]);
      return results;
    });
  }
  return out;
}

Tensor swiglu(const Tensor& gate_up) {
  const Tensors halves = as_floats(gate_up.detach()).chunk(2, 1);
  Tensor out = gate_forward(halves[1], halves[0], Activation::kSilu).to(gate_up.scalar_type());
  if (needs_backward({gate_up})) {
    record_backward("SwiGlu", {gate_up}, {out}, [gate_up](const Tensors& grads) {
      const Tensors inputs = as_floats(gate_up).chunk(2, 1);
      const Tensor d_gate_up = empty_floats(gate_up.sizes());
      const Tensors d_halves = d_gate_up.chunk(2, 1);
      gate_backward(inputs[1], inputs[0], Activation::kSilu, grads[0], d_halves[1], d_halves[0]);
      return Tensors{d_gate_up};
    });
  }
  return out;
}

Tensor softplus(const Tensor& x) {
  Tensor out = map_elements(
      x, [](float y) { return std::max(y, 0.0F) + std::log1p(std::exp(-std::abs(y))); });
  if (needs_backward({x})) {
    record_backward("Softplus", {x}, {out},
                    [x](const Tensors& grads) { return Tensors{grads[0] * widen(x).sigmoid()}; });
  }
  return out;
}

Tensor sigmoid(const Tensor& x) {
  Tensor out = map_elements(x, [](float y) { return 1 / (1 + std::exp(-y)); });
  if (needs_backward({x})) {
    record_backward("Sigmoid", {x}, {out}, [open = out.detach()](const Tensors& grads) {
      return Tensors{at::sigmoid_backward(grads[0], open)};
    });
  }
  return out;
}

void adamw_update(const Tensor& weights, const Tensor& mean, const Tensor& square,
                  const Tensor& grad, const kernels::AdamWStep& step) {
  for (const Tensor& tensor : {weights, mean, square, grad}) {
    TORCH_CHECK(tensor.is_contiguous() && tensor.numel() == grad.numel(),
                "AdamW needs contiguous tensors of one size");
  }
  const int64_t count = grad.numel();
  launch(AdamW{step, count, pointer(grad), pointer(weights), pointer(mean), pointer(square)},
         ceil_div(count, AdamW::kTaskElements), count);
}

}  // namespace inphase::ops::cpu
