#include <cmath>

#include "core/autograd.h"
#include "ops/cpu/ops.h"
#include "ops/cpu/views.h"

namespace inphase::ops::cpu {
namespace {

Tensor scale_heads(const Tensor& x, float scale, bool normalize) {
  if (!normalize) {
    return as_floats(x) * scale;
  }
  // L2 normalisation as an RMSNorm: the L2 norm is the RMS times the square root of the width.
  const auto width = static_cast<float>(x.size(2));
  const Tensor weight = at::full({x.size(2)}, scale / std::sqrt(width), at::kFloat);
  return cpu::rms_norm(x, weight, {.eps = 1e-6F / width});
}

Tensor dense_states(const Tensor& states) {
  return states.defined() ? states.to(at::kFloat).contiguous() : states;
}

/// The inputs as the kernels read them.
DeltaRuleInputs prepare(const DeltaRuleInputs& inputs, DeltaRuleOptions options) {
  return {as_floats(scale_heads(inputs.q, options.scale, options.normalize)),
          as_floats(scale_heads(inputs.k, 1, options.normalize)),
          as_floats(inputs.v),
          as_floats(inputs.g),
          as_floats(inputs.beta),
          dense_states(inputs.state)};
}

DeltaRule describe(const DeltaRuleInputs& in, const Segments& segments) {
  return {.boundaries = segments.boundaries.data(),
          .key_heads = in.k.size(1),
          .value_heads = in.v.size(1),
          .key_width = in.k.size(2),
          .value_width = in.v.size(2),
          .q = view(in.q),
          .k = view(in.k),
          .v = view(in.v),
          .g = view(in.g),
          .beta = view(in.beta),
          .initial_states = view(in.state)};
}

template <typename Job>
void launch_heads(const Job& job, const DeltaRuleInputs& in, const Segments& segments) {
  launch(job, segments.count() * in.v.size(1), in.v.numel() * in.k.size(2));
}

Tensor run_forward(const DeltaRuleInputs& in, const Segments& segments, const Tensor& final_states,
                   const Tensor& slots) {
  Tensor out = empty_floats(in.v.sizes());
  DeltaRule job = describe(in, segments);
  job.final_states = view(final_states);
  job.slots = pointer<int32_t>(slots);
  job.out = view(out);
  launch_heads(job, in, segments);
  return out;
}

Tensors run_backward(const DeltaRuleInputs& in, const Segments& segments, const Tensors& grads) {
  const Tensor d_out = grads[0].defined() ? as_floats(grads[0]) : zero_floats(in.v.sizes());
  const Tensor d_final = grads.size() > 1 ? dense_states(grads[1]) : Tensor();
  const DeltaRuleInputs d = {
      .q = empty_floats({in.v.size(0), in.v.size(1), in.k.size(2)}),
      .k = empty_floats({in.v.size(0), in.v.size(1), in.k.size(2)}),
      .v = empty_floats(in.v.sizes()),
      .g = empty_floats(in.g.sizes()),
      .beta = empty_floats(in.beta.sizes()),
      .state = in.state.defined() ? empty_floats(in.state.sizes()) : Tensor(),
  };
  launch_heads(DeltaRuleBackward{describe(in, segments), view(d_out), view(d_final), view(d.q),
                                 view(d.k), view(d.v), view(d.g), view(d.beta), view(d.state)},
               in, segments);
  const auto per_key_head = [key_heads = in.k.size(1)](const Tensor& x) {
    return x.size(1) == key_heads ? x : x.unflatten(1, {key_heads, -1}).sum(2);
  };
  return {per_key_head(d.q), per_key_head(d.k), d.v, d.g, d.beta, d.state};
}

}  // namespace

DeltaRuleResult gated_delta_rule(const DeltaRuleInputs& inputs, const Segments& segments,
                                 DeltaRuleOptions options) {
  const DeltaRuleInputs in = prepare(inputs, options);
  Tensor state;
  if (options.final_state) {
    state = empty_floats({segments.count(), in.v.size(1), in.v.size(2), in.k.size(2)});
  }
  const Tensor out = run_forward(in, segments, state, {});
  const Tensors sources = {in.q, in.k, in.v, in.g, in.beta, in.state};
  if (needs_backward(sources)) {
    record_backward(
        "DeltaRule", sources, state.defined() ? Tensors{out, state} : Tensors{out},
        [in, segments](const Tensors& grads) { return run_backward(in, segments, grads); });
  }
  return {out.to(inputs.v.scalar_type()), state};
}

Tensor gated_delta_rule_in_place(const DeltaRuleInputs& inputs, const Segments& segments,
                                 DeltaRuleOptions options, const Tensor& slots) {
  const DeltaRuleInputs in = prepare(inputs, options);
  TORCH_CHECK(in.state.is_same(inputs.state), "cached states must be contiguous float32");
  return run_forward(in, segments, in.state, slots);
}

}  // namespace inphase::ops::cpu
