#include "ops/cuda/delta_rule.h"

#include "core/autograd.h"
#include "ops/cuda/views.h"

namespace inphase::ops::cuda {

using kernels::kDeltaWidth;

DeltaRulePass::DeltaRulePass(const DeltaRuleInputs& inputs, Segments segments,
                             const Options& options, const DeltaRuleResult& result)
    : q_(inputs.q),
      k_(inputs.k),
      value_heads_(inputs.g.size(1)),
      segments_(std::move(segments)),
      options_(options.rule) {
  const auto scratch = [&](int64_t bytes) {
    return empty(q_, {segments_.chunks.size(0), value_heads_, bytes}, at::kByte);
  };
  plans_ = scratch(kernels::kDeltaPlanBytes);
  if (options.keep_for_backward) {
    states_ = scratch(kernels::kDeltaStateBytes);
    written_ = scratch(kernels::kDeltaWrittenBytes);
  }
  const kernels::DeltaRuleForward pass = {
      .v = input(inputs.v),
      .g = pointer(inputs.g),
      .beta = pointer(inputs.beta),
      .initial_state = pointer(inputs.state),
      .parents = pointer<int64_t>(options.parents),
      .output = output(result.output),
      .final_state = pointer(result.state),
      .leave_chunk_open = options.leave_chunk_open,
  };
  kernels::delta_rule_forward(describe(), pass, stream());
}

kernels::DeltaRule DeltaRulePass::describe() const {
  return {
      .q = input(q_),
      .k = input(k_),
      .rows = narrow_int(q_.size(0)),
      .key_heads = narrow_int(c10::multiply_integers(q_.sizes().slice(1)) / kDeltaWidth),
      .value_heads = narrow_int(value_heads_),
      .scale = options_.scale,
      .normalize = options_.normalize,
      .chunks = reinterpret_cast<const kernels::Chunk*>(pointer<int32_t>(segments_.chunks)),
      .boundaries = pointer<int32_t>(segments_.device_boundaries),
      .first_chunks = pointer<int32_t>(segments_.first_chunks),
      .chunk_count = narrow_int(segments_.chunks.size(0)),
      .segment_count = narrow_int(segments_.count()),
      .plans = pointer<uint8_t>(plans_),
      .states = pointer<uint8_t>(states_),
      .written = pointer<uint8_t>(written_),
  };
}

void DeltaRulePass::backward(const DeltaRuleResult& d_result,
                             const DeltaRuleInputs& d_inputs) const {
  const Tensor d_states = at::empty_like(states_);
  const kernels::DeltaRuleBackward pass = {
      .d_output = input(d_result.output),
      .d_final_state = pointer(d_result.state),
      .d_states = pointer<uint8_t>(d_states),
      .d_q = output(d_inputs.q),
      .d_k = output(d_inputs.k),
      .d_v = output(d_inputs.v),
      .d_g = pointer(d_inputs.g),
      .d_beta = pointer(d_inputs.beta),
      .d_initial_state = pointer(d_inputs.state),
  };
  kernels::delta_rule_backward(describe(), pass, stream());
}

Tensor DeltaRulePass::empty_state(const Tensor& like, const Segments& segments,
                                  int64_t value_heads) {
  return empty(like, {segments.count(), value_heads, kDeltaWidth, kDeltaWidth}, at::kFloat);
}

DeltaRuleResult gated_delta_rule(const DeltaRuleInputs& inputs, const Segments& segments,
                                 DeltaRuleOptions options) {
  const auto dense = [](const Tensor& x) { return x.defined() ? x.contiguous() : x; };
  const DeltaRuleInputs ready = {with_aligned_rows(inputs.q), with_aligned_rows(inputs.k),
                                 with_aligned_rows(inputs.v), dense(inputs.g),
                                 dense(inputs.beta),          dense(inputs.state)};
  const Tensors sources = {ready.q, ready.k, ready.v, ready.g, ready.beta, ready.state};
  const bool differentiable = needs_backward(sources);

  DeltaRuleResult result = {empty(ready.v, ready.v.sizes())};
  if (options.final_state) {
    result.state = DeltaRulePass::empty_state(ready.v, segments, ready.v.size(1));
  }
  const DeltaRulePass pass(ready, segments, {options, differentiable}, result);
  if (!differentiable) {
    return result;
  }
  const auto backward = [pass, ready, dense](const Tensors& grads) {
    const auto like = [](const Tensor& x) { return x.defined() ? empty(x, x.sizes()) : x; };
    const DeltaRuleInputs d = {like(ready.q), like(ready.k),    like(ready.v),
                               like(ready.g), like(ready.beta), like(ready.state)};
    const Tensor d_output =
        grads[0].defined() ? with_aligned_rows(grads[0]) : like(ready.v).zero_();
    pass.backward({d_output, dense(grads[1])}, d);
    return Tensors{d.q, d.k, d.v, d.g, d.beta, d.state};
  };
  record_backward("GatedDeltaRule", sources, {result.output, result.state}, backward);
  return result;
}

}  // namespace inphase::ops::cuda
