#include "ops/delta_net.h"

#include "core/autograd.h"
#include "kernels/delta_draft.h"
#include "ops/cuda/delta_net_steps.h"
#include "ops/cuda/delta_rule.h"
#include "ops/cuda/views.h"
#include "ops/rows.h"

namespace inphase::ops {

struct DraftUpdates {
  kernels::DeltaDraft op;
  Tensors pointed_into;
};

}  // namespace inphase::ops

namespace inphase::ops::cuda {
namespace {

template <typename T>
T* recent(const DeltaNetCache& cache) {
  return reinterpret_cast<T*>(pointer(cache.recent));
}

void draft_step(const kernels::DeltaStep& step, const Tensor& projected, const Batch& batch,
                const DeltaNetCache& cache, const Tensor& result) {
  Drafts& drafts = *batch.drafts;
  TORCH_CHECK(drafts.width <= kernels::kMostDraftRows, "a draft is too long for the kernels");
  const Tensor updates =
      empty(projected, {step.rows, step.value_heads, sizeof(kernels::DraftUpdate)}, at::kByte);
  const kernels::DeltaDraft op = {step, narrow_int(drafts.width),
                                  recent<kernels::PendingWrites>(cache),
                                  static_cast<kernels::DraftUpdate*>(updates.data_ptr())};
  kernels::delta_draft(op, output(result), stream());
  const Tensors pointed_into = {projected, updates, batch.slots, batch.positions};
  drafts.updates.push_back(std::make_shared<DraftUpdates>(DraftUpdates{op, pointed_into}));
}

Tensor decode_step(const Tensor& projected, const DeltaNetWeights& weights,
                   const DeltaNetShape& shape, const Batch& batch, const DeltaNetCache& cache) {
  Tensor result = empty(projected, {projected.size(0), shape.value_columns()});
  const kernels::DeltaStep step = {
      .projected = input(projected),
      .conv = pointer(weights.conv),
      .a_log = pointer(weights.a_log),
      .dt_bias = pointer(weights.dt_bias),
      .norm = pointer(weights.norm),
      .eps = shape.eps,
      .sigmoid_gate = shape.sigmoid_gate,
      .rows = narrow_int(projected.size(0)),
      .key_heads = narrow_int(shape.key_heads),
      .value_heads = narrow_int(shape.value_heads),
      .slots = pointer<int32_t>(batch.slots),
      .positions = pointer<int32_t>(batch.positions),
      .windows = output(cache.windows).data,
      .states = pointer(cache.states),
  };
  if (batch.drafts != nullptr) {
    draft_step(step, projected, batch, cache, result);
  } else if (batch.numerics == Numerics::kExact) {
    kernels::exact_delta_step(step, recent<kernels::OpenChunk>(cache), output(result), stream());
  } else {
    kernels::delta_step(step, recent<kernels::PendingWrites>(cache), output(result), stream());
  }
  return result;
}

/// The layer over a packed batch, with what its backward pass needs.
class PackedDeltaNetPass {
 public:
  PackedDeltaNetPass(const Tensor& projected, const DeltaNetWeights& weights,
                     const DeltaNetShape& shape, const Batch& batch)
      : steps_(projected, weights, shape, batch), shape_(shape), levels_(batch.levels) {}

  Tensor forward(const Batch& batch, const DeltaNetCache& cache, bool keep_for_backward) {
    const bool cached = cache.states.defined();
    const Tensor& projected = steps_.projected();
    const Tensor qkv = steps_.convolve(cached ? cache.windows.flatten(0, 1) : projected);
    const auto [g, beta] = steps_.gates();

    mixed_ = steps_.activations(shape_.value_columns());
    DeltaRulePass::Options options = {
        .rule = {.scale = shape_.query_scale()},
        .keep_for_backward = keep_for_backward,
        .leave_chunk_open = cached && batch.numerics == Numerics::kExact,
    };
    Tensor state = cached ? cache.states.index_select(0, batch.slots) : Tensor();
    for (const Level& level : levels_) {
      const Tensor initial = state;
      options.parents = level.parents.indices();
      state = cached || &level != &levels_.back() ? empty_state(level) : Tensor();
      rules_.emplace_back(rule_inputs(level, qkv, g, beta, initial), level.segments, options,
                          DeltaRuleResult{rows_of(level, mixed_), state});
    }
    if (cached) {
      store_conv_windows(projected.narrow(1, 0, shape_.conv_columns()), batch, cache.windows);
      cache.states.index_copy_(0, batch.slots.to(at::kLong), state);
    }
    if (options.leave_chunk_open) {
      keep_open_chunks(rule_inputs(levels_.front(), qkv, g, beta, state), batch, cache);
    }
    return steps_.normalise(mixed_);
  }

  /// The gradients of the projection, the conv, a_log, dt_bias and the norm.
  Tensors backward(const Tensor& d_result) const {
    const Tensor& projected = steps_.projected();
    const Tensor d_projected = steps_.activations(projected.size(1));
    const Tensor d_mixed = steps_.activations(shape_.value_columns());
    const Tensor d_norm = steps_.normalise_back(mixed_, d_result, d_mixed, d_projected);

    const Tensor d_qkv = steps_.activations(shape_.conv_columns());
    const Tensor d_g = steps_.per_head();
    const Tensor d_beta = steps_.per_head();
    backward_through_rules(d_mixed, d_qkv, d_g, d_beta);

    const Tensor d_gates = steps_.gates_back(d_g, d_beta, d_projected);
    const Tensor d_conv = steps_.convolve_back(projected, d_qkv, d_projected, d_projected);
    return {d_projected, d_conv, d_gates[0], d_gates[1], d_norm};
  }

 private:
  void keep_open_chunks(const DeltaRuleInputs& computed, const Batch& batch,
                        const DeltaNetCache& cache) const {
    const kernels::PrefilledSegments segments = {
        .k = input(computed.k),
        .v = input(computed.v),
        .g = pointer(computed.g),
        .beta = pointer(computed.beta),
        .states = pointer(computed.state),
        .boundaries = pointer<int32_t>(batch.segments.device_boundaries),
        .slots = pointer<int32_t>(batch.slots),
        .count = narrow_int(batch.segments.count()),
        .key_heads = narrow_int(shape_.key_heads),
        .value_heads = narrow_int(shape_.value_heads),
    };
    kernels::keep_open_chunks(segments, recent<kernels::OpenChunk>(cache), stream());
  }

  /// Children come first, since their initial states' gradients add up to their parent's final one.
  void backward_through_rules(const Tensor& d_mixed, const Tensor& d_qkv, const Tensor& d_g,
                              const Tensor& d_beta) const {
    Tensor d_final;
    for (size_t index = levels_.size(); index-- > 0;) {
      const Level& level = levels_[index];
      const Tensor d_initial = index > 0 ? empty_state(level) : Tensor();
      rules_[index].backward({rows_of(level, d_mixed), d_final},
                             rule_inputs(level, d_qkv, d_g, d_beta, d_initial));
      if (index > 0) {
        d_final = sum_rows(d_initial, level.parents, levels_[index - 1].segments.count());
      }
    }
  }

  Tensor empty_state(const Level& level) const {
    return DeltaRulePass::empty_state(mixed_, level.segments, shape_.value_heads);
  }

  static Tensor rows_of(const Level& level, const Tensor& all) {
    return all.narrow(0, level.first_row, level.segments.rows());
  }

  DeltaRuleInputs rule_inputs(const Level& level, const Tensor& qkv, const Tensor& g,
                              const Tensor& beta, const Tensor& state) const {
    const Tensors parts =
        rows_of(level, qkv)
            .split_with_sizes({shape_.key_columns(), shape_.key_columns(), shape_.value_columns()},
                              1);
    return {parts[0], parts[1], parts[2], rows_of(level, g), rows_of(level, beta), state};
  }

  DeltaNetSteps steps_;
  DeltaNetShape shape_;
  std::vector<Level> levels_;
  std::vector<DeltaRulePass> rules_;
  Tensor mixed_;
};

}  // namespace

Tensor delta_net(const Tensor& projected, const DeltaNetWeights& weights,
                 const DeltaNetShape& shape, const Batch& batch, const DeltaNetCache& cache) {
  if (batch.is_decode_step()) {
    return decode_step(projected, weights, shape, batch, cache);
  }
  const Tensors sources = {projected, weights.conv, weights.a_log, weights.dt_bias, weights.norm};
  const bool differentiable = needs_backward(sources);
  PackedDeltaNetPass pass(projected, weights, shape, batch);
  Tensor result = pass.forward(batch, cache, differentiable);
  if (differentiable) {
    record_backward("DeltaNet", sources, {result}, [pass = std::move(pass)](const Tensors& grads) {
      return pass.backward(with_aligned_rows(grads[0]));
    });
  }
  return result;
}

void commit_drafts(const Drafts& drafts, const Tensor& right) {
  std::vector<kernels::DeltaDraft> layers(drafts.updates.size());
  std::ranges::transform(drafts.updates, layers.begin(), &DraftUpdates::op);
  kernels::commit_delta_drafts(layers, pointer<int64_t>(right), stream());
}

}  // namespace inphase::ops::cuda
