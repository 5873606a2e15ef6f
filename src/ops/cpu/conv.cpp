#include "core/autograd.h"
#include "ops/cpu/ops.h"
#include "ops/cpu/views.h"

namespace inphase::ops::cpu {
namespace {

/// The conv's inputs as its kernels read them.
struct ConvInputs {
  std::vector<int32_t> boundaries;
  Tensor x;
  Tensor past;
  Tensor taps;

  Conv describe(const Tensor& out = {}) const {
    return {boundaries.data(), x.size(1), taps.size(0), view(x), view(past), view(taps), view(out)};
  }

  int64_t task_count() const { return past.size(0) * ceil_div(x.size(1), Conv::kTaskColumns); }
};

Tensors conv_backward(const ConvInputs& inputs, const Tensor& d_out) {
  const Tensor d_x = empty_floats(inputs.x.sizes());
  const Tensor d_past = zero_floats(inputs.past.sizes());
  const Tensor d_taps = zero_floats({d_past.size(0), inputs.taps.size(0), d_x.size(1)});
  launch(ConvBackward{inputs.describe(), view(d_out), view(d_x), view(d_past), view(d_taps)},
         inputs.task_count(), d_x.numel());
  return {d_x, d_past.flatten(0, 1), d_taps.sum(0).t().unsqueeze(1)};
}

}  // namespace

Tensor causal_conv(const Tensor& x, const Tensor& past, const Tensor& weight,
                   const Segments& segments) {
  const ConvInputs inputs = {
      .boundaries = segments.boundaries,
      .x = as_floats(x.detach()),
      .past = as_floats(past.detach()).unflatten(0, {segments.count(), weight.size(2) - 1}),
      .taps = as_floats(weight.detach().squeeze(1).t()),
  };
  Tensor out = empty_floats(x.sizes());
  launch(inputs.describe(out), inputs.task_count(), out.numel());
  if (needs_backward({x, past, weight})) {
    record_backward("CausalConv", {x, past, weight}, {out}, [inputs](const Tensors& grads) {
      return conv_backward(inputs, as_floats(grads[0]));
    });
  }
  return out;
}

}  // namespace inphase::ops::cpu
