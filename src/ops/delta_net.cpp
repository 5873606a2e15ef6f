#include "ops/delta_net.h"

#include "core/device.h"
#include "ops/cpu/ops.h"
#include "ops/delta_rule.h"
#include "ops/dispatch.h"
#include "ops/norm.h"

namespace inphase::ops {
namespace {

[[maybe_unused]] bool use_delta_net_kernels(const Tensor& projected, const DeltaNetShape& shape) {
  return use_kernel("Gated DeltaNet", projected, shape.has_kernels(),
                    "heads of width 128 and a conv of width 4");
}

/// For each row, the row `distance` tokens earlier, counting in the batch's rows followed by each
/// segment's `history_length` rows of history.
Tensor earlier_rows(const Segments& segments, int64_t distance, int64_t history_length) {
  std::vector<int64_t> rows;
  rows.reserve(segments.rows());
  for (int64_t segment = 0; segment < segments.count(); ++segment) {
    const int64_t history_end = segments.rows() + (segment + 1) * history_length;
    for (int64_t offset = -distance; offset < segments.length(segment) - distance; ++offset) {
      rows.push_back(offset + (offset < 0 ? history_end : segments.boundaries[segment]));
    }
  }
  return at::tensor(rows);
}

/// Runs the rule level by level, each segment starting from its parent's final state.
DeltaRuleResult run_levels(const DeltaRuleInputs& all, const std::vector<Level>& levels,
                           DeltaRuleOptions options) {
  Tensors outputs;
  Tensor state = all.state;
  for (const Level& level : levels) {
    const auto part = [&](const Tensor& x) {
      return levels.size() == 1 ? x : x.narrow(0, level.first_row, level.segments.rows());
    };
    if (level.parents.defined()) {
      state = state.index_select(0, level.parents.indices());
    }
    DeltaRuleOptions level_options = options;
    level_options.final_state |= &level != &levels.back();
    const DeltaRuleResult result = gated_delta_rule(
        {part(all.q), part(all.k), part(all.v), part(all.g), part(all.beta), state}, level.segments,
        level_options);
    outputs.push_back(result.output);
    state = result.state;
  }
  return {outputs.size() == 1 ? outputs.front() : at::cat(outputs), state};
}

/// The rule's q, k and v, from the conv's output.
DeltaRuleInputs split_heads(const Tensor& convolved, const DeltaNetShape& shape) {
  const Tensors qkv = convolved.split_with_sizes(
      {shape.key_columns(), shape.key_columns(), shape.value_columns()}, 1);
  return {.q = qkv[0].unflatten(1, {shape.key_heads, -1}),
          .k = qkv[1].unflatten(1, {shape.key_heads, -1}),
          .v = qkv[2].unflatten(1, {shape.value_heads, -1})};
}

/// [segments * reach, columns]: the conv's inputs just before each segment.
Tensor rows_before(const Segments& segments, int64_t reach, const Tensor& history,
                   const Tensor& history_rows) {
  if (!history_rows.defined()) {
    return at::zeros({segments.count() * reach, history.size(1)}, history.options());
  }
  const Tensor rows = history_rows.flatten();
  return history.index_select(0, rows.clamp_min(0)).masked_fill_((rows < 0).unsqueeze(1), 0);
}

Tensor conv_inputs_of(const Tensor& projected, const DeltaNetShape& shape) {
  return projected.narrow(1, 0, shape.conv_columns());
}

/// On the CPU's kernels, or else the references.
Tensor composed_delta_net(const Tensor& projected, const DeltaNetWeights& weights,
                          const DeltaNetShape& shape, const Batch& batch,
                          const DeltaNetCache& cache) {
  const bool cached = cache.states.defined();
  const Tensor conv_inputs = conv_inputs_of(projected, shape);
  const Tensor history = cached ? cache.windows.flatten(0, 1) : conv_inputs;
  DeltaRuleInputs inputs = delta_net_inputs(projected, history, weights, shape, batch);
  const DeltaRuleOptions options = {.scale = shape.query_scale(), .final_state = cached};
  if (!cached) {
    return delta_net_output(run_levels(inputs, batch.levels, options).output, projected, weights,
                            shape);
  }
  store_conv_windows(conv_inputs, batch, cache.windows);
  Tensor mixed;
  if (cpu::takes(projected)) {
    inputs.state = cache.states;
    mixed = cpu::gated_delta_rule_in_place(inputs, batch.segments, options, batch.slots);
  } else {
    inputs.state = cache.states.index_select(0, batch.slots);
    const DeltaRuleResult result = run_levels(inputs, batch.levels, options);
    cache.states.index_copy_(0, batch.slots.to(at::kLong), result.state);
    mixed = result.output;
  }
  return delta_net_output(mixed, projected, weights, shape);
}

}  // namespace

DeltaRuleInputs delta_net_inputs(const Tensor& projected, const Tensor& history,
                                 const DeltaNetWeights& weights, const DeltaNetShape& shape,
                                 const Batch& batch) {
  if constexpr (kCudaBuilt) {
    if (use_delta_net_kernels(projected, shape)) {
      const Tensors made = cuda::conv_and_gates(projected, history, weights, shape, batch);
      DeltaRuleInputs inputs = split_heads(made[0], shape);
      inputs.g = made[1];
      inputs.beta = made[2];
      return inputs;
    }
  }
  const Tensor x = conv_inputs_of(projected, shape);
  const Tensor& history_rows = batch.history_rows.indices();
  const Tensors b_and_a =
      widen(projected.narrow(1, shape.first_gate_column(), 2 * shape.value_heads)).chunk(2, 1);
  const Tensor time_step = b_and_a[1] + weights.dt_bias;
  const bool on_kernels = cpu::takes(projected);
  DeltaRuleInputs inputs = split_heads(
      on_kernels ? cpu::causal_conv(
                       x, rows_before(batch.segments, shape.conv_width - 1, history, history_rows),
                       weights.conv, batch.segments)
                 : reference::causal_conv(x, weights.conv, batch.segments, history, history_rows),
      shape);
  inputs.g =
      -weights.a_log.exp() * (on_kernels ? cpu::softplus(time_step) : at::softplus(time_step));
  inputs.beta = on_kernels ? cpu::sigmoid(b_and_a[0]) : at::sigmoid(b_and_a[0]);
  return inputs;
}

Tensor delta_net_output(const Tensor& mixed, const Tensor& projected,
                        const DeltaNetWeights& weights, const DeltaNetShape& shape) {
  if constexpr (kCudaBuilt) {
    if (use_delta_net_kernels(projected, shape)) {
      return cuda::gated_norm(mixed.flatten(1), projected, weights, shape);
    }
  }
  const Tensor z = projected.narrow(1, shape.conv_columns(), shape.value_columns())
                       .unflatten(1, {shape.value_heads, -1});
  const NormOptions norm = {.eps = shape.eps};
  const auto activation = shape.sigmoid_gate ? cpu::Activation::kSigmoid : cpu::Activation::kSilu;
  const Tensor gated = cpu::takes(projected)
                           ? cpu::gated(cpu::rms_norm(mixed, weights.norm, norm), z, activation)
                           : reference::rms_norm(mixed, weights.norm, norm) *
                                 (shape.sigmoid_gate ? at::sigmoid(widen(z)) : at::silu(widen(z)));
  return gated.flatten(1).to(projected.scalar_type());
}

Tensor reference::causal_conv(const Tensor& x, const Tensor& weight, const Segments& segments,
                              const Tensor& history, const Tensor& history_rows) {
  const int64_t reach = weight.size(2) - 1;
  const Tensor past = rows_before(segments, reach, history, history_rows);
  const Tensor extended = widen(at::cat({x, past}));
  const Tensors taps = weight.squeeze(1).t().contiguous().unbind(0);
  Tensor sum = widen(x) * taps[reach];
  for (int64_t distance = 1; distance <= reach; ++distance) {
    const Tensor rows = upload(earlier_rows(segments, distance, reach), x.device());
    sum = at::addcmul(sum, extended.index_select(0, rows), taps[reach - distance]);
  }
  return at::silu(sum).to(x.scalar_type());
}

void store_conv_windows(const Tensor& conv_inputs, const Batch& batch, const Tensor& windows) {
  windows.flatten(0, 1).index_copy_(0, batch.window_rows,
                                    conv_inputs.index_select(0, batch.window_sources));
}

Tensor delta_net(const Tensor& projected, const DeltaNetWeights& weights,
                 const DeltaNetShape& shape, const Batch& batch, const DeltaNetCache& cache) {
  if constexpr (kCudaBuilt) {
    if (use_delta_net_kernels(projected, shape)) {
      return cuda::delta_net(projected, weights, shape, batch, cache);
    }
  }
  return composed_delta_net(projected, weights, shape, batch, cache);
}

void commit_drafts([[maybe_unused]] const Drafts& drafts, [[maybe_unused]] const Tensor& right) {
  if constexpr (kCudaBuilt) {
    cuda::commit_drafts(drafts, right);
  }
}

}  // namespace inphase::ops
