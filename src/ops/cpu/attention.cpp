#include <cmath>

#include "core/autograd.h"
#include "ops/cpu/ops.h"
#include "ops/cpu/views.h"
#include "ops/rows.h"

namespace inphase::ops::cpu {
namespace {

// Queries per block, counted over all heads of a GQA group. They amortise packing the keys.
constexpr int64_t kBlockQueries = 192;

/// [rows, 2, pairs]: RoPE's cosines and sines.
Tensor rope_table(const Batch& batch, const Tensor& frequencies, float magnitude) {
  const Tensor positions =
      batch.rope_positions.defined() ? batch.rope_positions : batch.positions.unsqueeze(1);
  const int64_t pairs = frequencies.size(0);
  Tensor cos_sin = empty_floats({positions.size(0), 2, pairs});
  const View to = view(cos_sin);
  const auto position = positions.accessor<int32_t, 2>();
  const auto frequency = frequencies.accessor<float, 1>();
  for (int64_t row = 0; row < position.size(0); ++row) {
    for (int64_t pair = 0; pair < pairs; ++pair) {
      // The angle is rounded to float32, as in the implementations these models were trained with.
      const float angle =
          static_cast<float>(position[row][pair % position.size(1)]) * frequency[pair];
      to.at(row, 0)[pair] = std::cos(angle) * magnitude;
      to.at(row, 1)[pair] = std::sin(angle) * magnitude;
    }
  }
  return cos_sin;
}

Tensor rotate(const Tensor& x, const Tensor& cos_sin, bool backwards = false) {
  const Tensor wide = as_floats(x.detach());
  Tensor out = empty_floats(x.sizes());
  launch_rows(
      Rotate{row_shape(x), cos_sin.size(2), view(wide), view(cos_sin), backwards, view(out)},
      row_shape(x));
  if (needs_backward({x})) {
    record_backward("Rotate", {x}, {out}, [cos_sin, backwards](const Tensors& grads) {
      return Tensors{rotate(grads[0], cos_sin, !backwards)};
    });
  }
  return out;
}

/// Causal attention of float32 queries. Keys and values are read in place, without a gather.
class CausalAttention {
 public:
  CausalAttention(const Tensor& q, const Tensor& k, const Tensor& v, const Batch& batch,
                  int64_t window, const Tensor& sinks)
      : q_(q.detach()),
        sinks_(sinks.defined() ? sinks.detach().contiguous() : sinks),
        window_(window),
        keys_(with_dense_rows(k.detach().flatten(1))),
        values_(with_dense_rows(v.detach().flatten(1))),
        key_rows_(batch.key_rows),
        key_heads_(k.size(1)),
        key_count_(batch.keys.rows()) {
    const int64_t block_rows = ceil_div(kBlockQueries, q.size(1) / key_heads_);
    for (int64_t segment = 0; segment < batch.segments.count(); ++segment) {
      const int64_t length = batch.segments.length(segment);
      const int64_t past = batch.keys.length(segment) - length;
      for (int64_t row = 0; row < length; row += block_rows) {
        const int64_t unseen = window > 0 ? std::max<int64_t>(past + row + 1 - window, 0) : 0;
        blocks_.push_back({.first_row = batch.segments.boundaries[segment] + row,
                           .rows = std::min(block_rows, length - row),
                           .first_key = batch.keys.boundaries[segment] + unseen,
                           .past = past + row - unseen});
      }
      first_blocks_.push_back(std::ssize(blocks_));
    }
  }

  Tensor forward() const {
    Tensor out = empty_floats(q_.sizes());
    launch(describe(out), std::ssize(blocks_) * key_heads_, elements());
    return out;
  }

  Tensors backward(const Tensor& d_out) const {
    const Tensor d_q = empty_floats(q_.sizes());
    const Tensor d_keys = zero_floats({key_count_, key_heads_, q_.size(2)});
    const Tensor d_values = zero_floats(d_keys.sizes());
    const Tensor d_sinks = sinks_.defined() ? empty_floats({q_.size(0), q_.size(1), 1}) : Tensor();
    launch(AttentionBackward{describe({}), first_blocks_.data(), view(d_out), view(d_q),
                             view(d_keys), view(d_values), view(d_sinks)},
           (std::ssize(first_blocks_) - 1) * key_heads_, elements());
    const auto per_stored_row = [&](const Tensor& x) {
      return key_rows_.defined() ? sum_rows(x, key_rows_, keys_.size(0)) : x;
    };
    return {d_q, per_stored_row(d_keys), per_stored_row(d_values),
            d_sinks.defined() ? d_sinks.sum(0).flatten() : Tensor()};
  }

 private:
  Attention describe(const Tensor& out) const {
    Attention job = {.blocks = blocks_.data(),
                     .key_heads = key_heads_,
                     .group = q_.size(1) / key_heads_,
                     .width = q_.size(2),
                     .scale = static_cast<float>(1 / std::sqrt(q_.size(2))),
                     .window = window_,
                     .sinks = pointer(sinks_),
                     .q = view(q_),
                     .keys = matrix(keys_),
                     .values = matrix(values_),
                     .out = view(out)};
    job.keys.row_index = job.values.row_index = pointer<int64_t>(key_rows_.indices());
    return job;
  }

  int64_t elements() const { return 2 * (q_.numel() + key_count_ * keys_.size(1)); }

  Tensor q_;
  Tensor sinks_;
  int64_t window_;
  Tensor keys_;
  Tensor values_;
  RowMap key_rows_;
  int64_t key_heads_;
  int64_t key_count_;
  std::vector<QueryBlock> blocks_;
  std::vector<int64_t> first_blocks_ = {0};
};

Tensor causal_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Batch& batch,
                        int64_t window, const Tensor& sinks) {
  const CausalAttention attention(q, k, v, batch, window, sinks);
  Tensor out = attention.forward();
  if (needs_backward({q, k, v, sinks})) {
    record_backward("CausalAttention", {q, k, v, sinks}, {out}, [attention](const Tensors& grads) {
      return attention.backward(as_floats(grads[0]));
    });
  }
  return out;
}

}  // namespace

Tensor packed_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Batch& batch) {
  return causal_attention(widen(q), k, v, batch, /*window=*/0, {}).to(q.scalar_type());
}

Tensor attention(const Tensor& projected, const AttentionWeights& weights,
                 const AttentionShape& shape, const Batch& batch, const AttentionCache& cache) {
  const Tensors parts = projected.split_with_sizes(
      {shape.query_columns(), shape.key_columns(), shape.key_columns()}, 1);
  const Tensors query_and_gate =
      parts[0].unflatten(1, {shape.query_heads, -1}).split(shape.width, 2);

  const Tensor cos_sin = rope_table(batch, weights.rope_frequencies, shape.rope_magnitude);
  const auto prepare = [&](const Tensor& heads, const Tensor& norm) {
    return rotate(norm.defined() ? cpu::rms_norm(heads, norm, shape.norm) : heads, cos_sin);
  };
  const Tensor q = prepare(query_and_gate[0], weights.query_norm);
  // Keys are rounded as a cache would hold them, whether or not there is one.
  Tensor k = prepare(parts[1].unflatten(1, {shape.key_heads, -1}), weights.key_norm)
                 .to(projected.scalar_type());
  Tensor v = parts[2].unflatten(1, {shape.key_heads, -1});
  Batch attended = {.segments = batch.segments, .keys = batch.keys, .key_rows = batch.key_rows};
  if (cache.keys.defined() && shape.window > 0) {
    VisibleKeys visible = visible_keys(k, v, batch, cache, shape.window);
    k = visible.keys;
    v = visible.values;
    attended.keys = std::move(visible.segments);
    attended.key_rows = {};
  } else if (cache.keys.defined()) {
    cache.keys.index_copy_(0, batch.cache_rows, k);
    cache.values.index_copy_(0, batch.cache_rows, v);
    if (batch.key_rows.defined()) {
      k = cache.keys;
      v = cache.values;
    }
  }

  Tensor output = causal_attention(q, k, v, attended, shape.window, weights.sinks);
  if (shape.gated) {
    output = gated(output, query_and_gate[1], Activation::kSigmoid);
  }
  return output.flatten(1).to(projected.scalar_type());
}

}  // namespace inphase::ops::cpu
