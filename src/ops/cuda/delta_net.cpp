#include "ops/delta_net.h"

#include "core/autograd.h"
#include "kernels/conv.h"
#include "kernels/delta_gates.h"
#include "kernels/delta_step.h"
#include "kernels/norm.h"
#include "ops/cuda/delta_rule.h"
#include "ops/cuda/views.h"
#include "ops/rows.h"

namespace inphase::ops::cuda {
namespace {

template <typename T>
T* recent(const DeltaNetCache& cache) {
  return reinterpret_cast<T*>(pointer(cache.recent));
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
      .rows = narrow_int(projected.size(0)),
      .key_heads = narrow_int(shape.key_heads),
      .value_heads = narrow_int(shape.value_heads),
      .slots = pointer<int32_t>(batch.slots),
      .positions = pointer<int32_t>(batch.positions),
      .windows = output(cache.windows).data,
      .states = pointer(cache.states),
  };
  if (batch.numerics == Numerics::kExact) {
    kernels::exact_delta_step(step, recent<kernels::OpenChunk>(cache), output(result), stream());
  } else {
    kernels::delta_step(step, recent<kernels::PendingWrites>(cache), output(result), stream());
  }
  return result;
}

/// The layer over a packed batch, with what its backward pass needs.
class PackedPass {
 public:
  PackedPass(Tensor projected, DeltaNetWeights weights, const DeltaNetShape& shape,
             const Batch& batch)
      : projected_(std::move(projected)),
        weights_(std::move(weights)),
        shape_(shape),
        rows_(projected_.size(0)),
        chunks_(batch.segments.chunks),
        history_rows_(batch.history_rows),
        levels_(batch.levels) {}

  Tensor forward(const Batch& batch, const DeltaNetCache& cache, bool keep_for_backward) {
    const bool cached = cache.states.defined();
    const Tensor qkv = activations(shape_.conv_columns());
    const Tensor history = cached ? cache.windows.flatten(0, 1) : projected_;
    kernels::causal_conv_forward(conv(history), output(qkv), stream());
    const Tensor g = per_head();
    const Tensor beta = per_head();
    kernels::delta_gates_forward(gates(), pointer(g), pointer(beta), stream());

    mixed_ = activations(shape_.value_columns());
    const DeltaRulePass::Options options = {
        .rule = {.scale = shape_.query_scale()},
        .keep_for_backward = keep_for_backward,
        .leave_chunk_open = cached && batch.numerics == Numerics::kExact,
    };
    Tensor state = cached ? cache.states.index_select(0, batch.slots) : Tensor();
    for (const Level& level : levels_) {
      const Tensor initial =
          level.parents.defined() ? state.index_select(0, level.parents.indices()) : state;
      state = cached || &level != &levels_.back() ? empty_state(level) : Tensor();
      rules_.emplace_back(rule_inputs(level, qkv, g, beta, initial), level.segments, options,
                          DeltaRuleResult{rows_of(level, mixed_), state});
    }
    if (cached) {
      store_conv_windows(projected_.narrow(1, 0, shape_.conv_columns()), batch, cache.windows);
      cache.states.index_copy_(0, batch.slots.to(at::kLong), state);
    }
    if (options.leave_chunk_open) {
      keep_open_chunks(rule_inputs(levels_.front(), qkv, g, beta, state), batch, cache);
    }

    Tensor result = activations(shape_.value_columns());
    kernels::gated_norm_forward(norm(), output(result), stream());
    return result;
  }

  /// The gradients of the projection, the conv, a_log, dt_bias and the norm.
  Tensors backward(const Tensor& d_result) const {
    const Tensor d_projected = activations(projected_.size(1));
    const Tensor d_mixed = activations(shape_.value_columns());
    const int parts = partial_sums(rows_, 4);
    const Tensor d_norm = floats({parts, shape_.value_width});
    kernels::gated_norm_backward(norm(), input(d_result), output(d_mixed),
                                 output(z_columns(d_projected)), pointer(d_norm), parts, stream());

    const Tensor d_qkv = activations(shape_.conv_columns());
    const Tensor d_g = per_head();
    const Tensor d_beta = per_head();
    backward_through_rules(d_mixed, d_qkv, d_g, d_beta);

    const int gate_parts = partial_sums(rows_, 24);
    const Tensor d_gate_weights = floats({gate_parts, 2, shape_.value_heads});
    kernels::delta_gates_backward(gates(), pointer(d_g), pointer(d_beta),
                                  output(gate_columns(d_projected)), pointer(d_gate_weights),
                                  gate_parts, stream());
    const Tensor d_gates = sum_parts(d_gate_weights);
    const Tensor d_conv = backward_through_conv(d_qkv, d_projected);
    return {d_projected, d_conv, d_gates[0], d_gates[1], sum_parts(d_norm)};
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

  Tensor backward_through_conv(const Tensor& d_qkv, const Tensor& d_projected) const {
    const int64_t columns = shape_.conv_columns();
    const Tensor d_weight = floats({chunks_.size(0), columns, 1, shape_.conv_width});
    const Tensor d_history = history_rows_.defined()
                                 ? empty(projected_, {history_rows_.indices().numel(), columns})
                                 : Tensor();
    kernels::causal_conv_backward(conv(projected_), input(d_qkv),
                                  {output(d_projected), output(d_history), pointer(d_weight)},
                                  stream());
    if (d_history.defined()) {
      cuda::add_rows(d_projected.narrow(1, 0, columns), history_rows_, d_history);
    }
    return sum_parts(d_weight);
  }

  Tensor activations(int64_t columns) const { return empty(projected_, {rows_, columns}); }
  Tensor floats(at::IntArrayRef shape) const { return empty(projected_, shape, at::kFloat); }
  Tensor per_head() const { return floats({rows_, shape_.value_heads}); }
  Tensor empty_state(const Level& level) const {
    return DeltaRulePass::empty_state(projected_, level.segments, shape_.value_heads);
  }

  Tensor z_columns(const Tensor& all) const {
    return all.narrow(1, shape_.conv_columns(), shape_.value_columns());
  }
  Tensor gate_columns(const Tensor& all) const { return all.slice(1, shape_.first_gate_column()); }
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

  kernels::CausalConv conv(const Tensor& history) const {
    return {
        .x = input(projected_),
        .weight = pointer(weights_.conv),
        .columns = narrow_int(shape_.conv_columns()),
        .chunks = reinterpret_cast<const kernels::Chunk*>(pointer<int32_t>(chunks_)),
        .chunk_count = narrow_int(chunks_.size(0)),
        .history_rows = pointer<int64_t>(history_rows_.indices()),
        .history = input(history),
    };
  }

  kernels::DeltaGates gates() const {
    const Tensor b_and_a = gate_columns(projected_);
    return {input(b_and_a), pointer(weights_.a_log),        pointer(weights_.dt_bias),
            rows_,          narrow_int(shape_.value_heads), narrow_int(b_and_a.size(1))};
  }

  kernels::GatedNorm norm() const {
    return {input(mixed_), input(z_columns(projected_)),   pointer(weights_.norm),
            rows_,         narrow_int(shape_.value_heads), shape_.eps};
  }

  Tensor projected_;
  DeltaNetWeights weights_;
  DeltaNetShape shape_;
  int64_t rows_;
  Tensor chunks_;
  RowMap history_rows_;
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
  PackedPass pass(projected.detach(), weights, shape, batch);
  Tensor result = pass.forward(batch, cache, differentiable);
  if (differentiable) {
    record_backward("DeltaNet", sources, {result}, [pass = std::move(pass)](const Tensors& grads) {
      return pass.backward(with_aligned_rows(grads[0]));
    });
  }
  return result;
}

}  // namespace inphase::ops::cuda
