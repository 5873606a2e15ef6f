#include "ops/attention.h"

#include "core/autograd.h"
#include "kernels/exact_attention.h"
#include "kernels/paged_attention.h"
#include "ops/cuda/softmax_attention.h"
#include "ops/cuda/views.h"
#include "ops/rows.h"

namespace inphase::ops::cuda {
namespace {

kernels::Rope describe(const Tensor& projected, const AttentionWeights& weights,
                       const AttentionShape& shape, const Tensor& positions, const Tensor& axes) {
  return {
      .heads = {input(projected), projected.size(0), narrow_int(shape.query_heads),
                narrow_int(shape.key_heads), narrow_int(shape.width), shape.gated},
      .query_norm = pointer(weights.query_norm),
      .key_norm = pointer(weights.key_norm),
      .eps = shape.norm.eps,
      .weight_offset = shape.norm.weight_offset,
      .positions = pointer<int32_t>(positions),
      .frequencies = pointer(weights.rope_frequencies),
      .pairs = narrow_int(weights.rope_frequencies.size(0)),
      .magnitude = shape.rope_magnitude,
      .axes = pointer<int32_t>(axes),
  };
}

/// A new tensor either way, since a result must not be one that the backward pass holds.
Tensor apply_gate(const kernels::AttentionHeads& heads, const Tensor& mixed) {
  if (!heads.gated) {
    return mixed.detach();
  }
  Tensor result = at::empty_like(mixed);
  kernels::output_gate_forward(heads, input(mixed), output(result), stream());
  return result;
}

Tensor decode_step(const Tensor& projected, const AttentionWeights& weights,
                   const AttentionShape& shape, const Batch& batch, const AttentionCache& cache) {
  const int64_t rows = projected.size(0);
  kernels::Rope rope = describe(projected, weights, shape, batch.positions, {});
  rope.shifts = pointer<int32_t>(batch.rope_shifts);
  const bool has_rings = shape.window > 0;
  const kernels::PagedCache pages = {
      output(has_rings ? cache.keys.flatten(0, 1) : cache.keys),
      output(has_rings ? cache.values.flatten(0, 1) : cache.values),
      {pointer<int32_t>(batch.page_table), batch.page_table.size(1)}};
  Tensor result = empty(projected, {rows, shape.query_heads * shape.width});
  if (batch.numerics == Numerics::kExact) {
    const Tensor q = at::empty_like(result);
    kernels::rope_into_cache(rope, output(q), pages, stream());
    const kernels::CachedAttention op = {rope.heads, input(q), pages, rope.positions,
                                         output(result)};
    kernels::exact_attention(op, stream());
    return apply_gate(rope.heads, result);
  }
  kernels::SlidingWindow window = {};
  if (has_rings) {
    window = {narrow_int(shape.window), narrow_int(cache.keys.size(1) / kernels::kPageTokens),
              pointer<int32_t>(batch.slots)};
  }
  const int splits = kernels::paged_attention_splits(
      rope.heads, has_rings ? window.ring_pages : narrow_int(batch.page_table.size(1)));
  const Tensor outputs = empty(result, {rows, shape.query_heads, splits, shape.width}, at::kFloat);
  const Tensor scales = empty(result, {rows, shape.query_heads, splits, 2}, at::kFloat);
  const int draft_width = batch.drafts != nullptr ? narrow_int(batch.drafts->width) : 1;
  kernels::paged_attention({rope, pages, window, pointer(weights.sinks), draft_width, splits,
                            pointer(outputs), pointer(scales)},
                           output(result), stream());
  return result;
}

/// The layer over a packed batch, with what its backward pass needs.
class PackedAttentionPass {
 public:
  PackedAttentionPass(Tensor projected, AttentionWeights weights, const AttentionShape& shape,
                      const Batch& batch)
      : projected_(std::move(projected)),
        weights_(std::move(weights)),
        shape_(shape),
        positions_(batch.positions),
        rope_positions_(batch.rope_positions),
        key_rows_(batch.key_rows) {}

  Tensor forward(const Batch& batch, const AttentionCache& cache) {
    const Tensor q = heads(shape_.query_heads);
    const Tensor own_keys = heads(shape_.key_heads);
    kernels::rope_forward(rope(), output(q), output(own_keys), stream());
    const Tensor own_values =
        projected_.slice(1, shape_.query_columns() + shape_.key_columns()).view(own_keys.sizes());
    const auto [k, v, keys] = visible_keys(own_keys, own_values, batch, cache, shape_.window);
    attention_ = SoftmaxAttention(q, k, v, batch.segments, keys, batch.numerics, shape_.window);
    if (weights_.sinks.defined()) {
      attention_.add_sinks(weights_.sinks);
    }
    return apply_gate(rope().heads, attention_.output().flatten(1));
  }

  /// The gradients of the projection, the two norms and the sinks.
  Tensors backward(const Tensor& d_result) const {
    const Tensor d_projected = empty(projected_, projected_.sizes());
    Tensor d_mixed = d_result.unflatten(1, {shape_.query_heads, shape_.width});
    if (shape_.gated) {
      d_mixed = heads(shape_.query_heads);
      kernels::output_gate_backward(rope().heads, input(attention_.output()), input(d_result),
                                    output(d_mixed), output(d_projected), stream());
    }
    const auto [d_q, d_k, d_v] = attention_.backward(d_mixed);
    const Tensor d_keys = for_own_rows(d_k);
    const Tensor d_values = for_own_rows(d_v);

    const int parts = partial_sums(projected_.size(0), 4);
    const Tensor d_norms = empty(projected_, {parts, 2, shape_.width}, at::kFloat);
    kernels::rope_backward(rope(), input(d_q), input(d_keys), input(d_values), output(d_projected),
                           pointer(d_norms), parts, stream());
    const Tensor d_sinks =
        weights_.sinks.defined() ? attention_.sink_gradients(weights_.sinks, d_mixed) : Tensor();
    if (!weights_.query_norm.defined()) {
      return {d_projected, Tensor(), Tensor(), d_sinks};
    }
    const Tensor sums = sum_parts(d_norms);
    return {d_projected, sums[0], sums[1], d_sinks};
  }

 private:
  kernels::Rope rope() const {
    return describe(projected_, weights_, shape_, positions_, rope_positions_);
  }

  Tensor heads(int64_t count) const {
    return empty(projected_, {projected_.size(0), count, shape_.width});
  }

  /// A row that several segments see gets the sum of their gradients.
  Tensor for_own_rows(const Tensor& d_visible) const {
    if (!key_rows_.defined()) {
      return d_visible;
    }
    return sum_rows(d_visible, key_rows_, projected_.size(0));
  }

  Tensor projected_;
  AttentionWeights weights_;
  AttentionShape shape_;
  Tensor positions_;
  Tensor rope_positions_;
  RowMap key_rows_;
  SoftmaxAttention attention_;
};

}  // namespace

Tensor packed_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Batch& batch) {
  const SoftmaxAttention attention(q.detach(), k.detach(), v.detach(), batch.segments, batch.keys,
                                   batch.numerics);
  Tensor result = attention.output().detach();
  if (needs_backward({q, k, v})) {
    record_backward("PackedAttention", {q, k, v}, {result}, [attention](const Tensors& grads) {
      const auto [d_q, d_k, d_v] = attention.backward(grads[0].contiguous());
      return Tensors{d_q, d_k, d_v};
    });
  }
  return result;
}

Tensor attention(const Tensor& projected, const AttentionWeights& weights,
                 const AttentionShape& shape, const Batch& batch, const AttentionCache& cache) {
  if (batch.is_decode_step()) {
    return decode_step(projected, weights, shape, batch, cache);
  }
  PackedAttentionPass pass(projected.detach(), weights, shape, batch);
  Tensor result = pass.forward(batch, cache);
  const Tensors sources = {projected, weights.query_norm, weights.key_norm, weights.sinks};
  if (needs_backward(sources)) {
    record_backward("Attention", sources, {result}, [pass = std::move(pass)](const Tensors& grads) {
      return pass.backward(with_aligned_rows(grads[0]));
    });
  }
  return result;
}

}  // namespace inphase::ops::cuda
