#include "ops/attention.h"

#include <cmath>

#include "core/device.h"
#include "kernels/chunk.h"
#include "ops/cpu/ops.h"
#include "ops/dispatch.h"

namespace inphase::ops {
namespace {

/// Rotates x [rows, heads, width] by `angles` [rows, 1, pairs].
Tensor rotate(const Tensor& x, const Tensor& angles, float magnitude) {
  const int64_t pairs = angles.size(2);
  const Tensors parts = x.split_with_sizes({pairs, pairs, x.size(2) - 2 * pairs}, 2);
  const Tensor cos = angles.cos() * magnitude;
  const Tensor sin = angles.sin() * magnitude;
  return at::cat({parts[0] * cos - parts[1] * sin, parts[1] * cos + parts[0] * sin, parts[2]}, 2);
}

/// [segments, 1, queries, keys]: a segment's queries are the last of its keys' tokens.
Tensor causal_mask(const PaddedGroup& queries, const PaddedGroup& keys, int64_t window) {
  const auto indices = [](const PaddedGroup& group) {
    return at::arange(group.rows.size(1), group.rows.options());
  };
  const Tensor past = keys.valid.sum(1, /*keepdim=*/true) - queries.valid.sum(1, /*keepdim=*/true);
  const Tensor own = (indices(queries) + past).clamp_max(keys.rows.size(1) - 1);
  const Tensor distance = (own.unsqueeze(2) - indices(keys)).unsqueeze(1);
  return window > 0 ? (distance >= 0) & (distance < window) : distance >= 0;
}

/// On tensors [segments, heads, rows, width].
Tensor attend_with_sinks(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask,
                         const Tensor& sinks) {
  const auto for_each_query_head = [&](const Tensor& x) {
    return widen(x).repeat_interleave(q.size(1) / x.size(1), 1);
  };
  const Tensor scores = (widen(q).matmul(for_each_query_head(k).mT()) / std::sqrt(q.size(3)))
                            .masked_fill(~mask, -INFINITY);
  const Tensor log_sums =
      at::logaddexp(scores.logsumexp(3, /*keepdim=*/true), sinks.view({-1, 1, 1}));
  return (scores - log_sums).exp().matmul(for_each_query_head(v)).to(q.scalar_type());
}

Tensor causal_attention(const Tensor& q, const VisibleKeys& visible, const Segments& segments,
                        int64_t window = 0, const Tensor& sinks = {}) {
  std::vector<PaddedGroup> groups;
  Tensors outputs;
  for (const auto& members : group_by_length(segments)) {
    const PaddedGroup& queries = groups.emplace_back(pad_segments(segments, members, q.device()));
    const PaddedGroup keys = pad_segments(visible.segments, members, q.device());
    std::optional<Tensor> mask;
    if (visible.segments.rows() > segments.rows() || window > 0 || sinks.defined()) {
      mask = causal_mask(queries, keys, window);
    }
    const Tensor own = queries.gather(q).transpose(1, 2);
    const Tensor k = keys.gather(visible.keys).transpose(1, 2);
    const Tensor v = keys.gather(visible.values).transpose(1, 2);
    const Tensor output =
        mask && sinks.defined()
            ? attend_with_sinks(own, k, v, *mask, sinks)
            : at::scaled_dot_product_attention(own, k, v, mask, /*dropout_p=*/0.0,
                                               /*is_causal=*/!mask.has_value(),
                                               /*scale=*/std::nullopt, /*enable_gqa=*/true);
    outputs.push_back(output.transpose(1, 2));
  }
  return unpad(segments, groups, outputs);
}

/// Takes from the rings what the segments can still see, and then writes their last tokens there.
VisibleKeys visible_in_rings(const Tensor& k, const Tensor& v, const Batch& batch,
                             const AttentionCache& cache, int64_t window) {
  const int64_t length = cache.keys.size(1);
  std::vector<int64_t> read;     // pairs of a segment and a row of its ring
  std::vector<int64_t> written;  // the same, ...
  std::vector<int64_t> sources;  // ... and the batch's row for each
  std::vector<int64_t> order;    // among the batch's rows, followed by those that are read
  std::vector<int32_t> edges = {0};
  for (int64_t segment = 0; segment < batch.segments.count(); ++segment) {
    const int64_t end = batch.keys.length(segment);
    const int64_t start = end - batch.segments.length(segment);
    for (int64_t position = std::max<int64_t>(start - window + 1, 0); position < start;
         ++position) {
      order.push_back(k.size(0) + std::ssize(read) / 2);
      read.insert(read.end(), {segment, position % length});
    }
    for (int64_t position = start; position < end; ++position) {
      order.push_back(batch.segments.boundaries[segment] + position - start);
      if (position >= end - length) {
        sources.push_back(order.back());
        written.insert(written.end(), {segment, position % length});
      }
    }
    edges.push_back(static_cast<int32_t>(order.size()));
  }
  const auto rows_of_rings = [&](const std::vector<int64_t>& pairs) {
    const Tensors both = upload(pairs, k.device()).view({-1, 2}).unbind(1);
    return at::add(both[1], batch.slots.index_select(0, both[0]), length);
  };
  VisibleKeys visible = {k, v, batch.segments};
  if (!read.empty()) {
    const Tensor past = rows_of_rings(read);
    const Tensor places = upload(order, k.device());
    const auto with_past = [&](const Tensor& own, const Tensor& rings) {
      return at::cat({own, rings.flatten(0, 1).index_select(0, past)}).index_select(0, places);
    };
    visible = {
        with_past(k, cache.keys), with_past(v, cache.values), {std::move(edges), k.device()}};
  }
  const Tensor targets = rows_of_rings(written);
  const Tensor latest = upload(sources, k.device());
  cache.keys.flatten(0, 1).index_copy_(0, targets, k.index_select(0, latest));
  cache.values.flatten(0, 1).index_copy_(0, targets, v.index_select(0, latest));
  return visible;
}

Tensor reference_attention(const Tensor& projected, const AttentionWeights& weights,
                           const AttentionShape& shape, const Batch& batch,
                           const AttentionCache& cache) {
  const Tensors parts = projected.split_with_sizes(
      {shape.query_columns(), shape.key_columns(), shape.key_columns()}, 1);
  const Tensors query_and_gate =
      parts[0].unflatten(1, {shape.query_heads, -1, shape.width}).unbind(2);

  const Tensor angles = batch.rope_angles(weights.rope_frequencies);
  const auto prepare = [&](const Tensor& heads, const Tensor& norm) {
    const Tensor x = norm.defined() ? reference::rms_norm(heads, norm, shape.norm) : widen(heads);
    return rotate(x, angles.to(x.scalar_type()).unsqueeze(1), shape.rope_magnitude)
        .to(projected.scalar_type());
  };
  const Tensor q = prepare(query_and_gate[0], weights.query_norm);
  const VisibleKeys visible =
      visible_keys(prepare(parts[1].unflatten(1, {shape.key_heads, -1}), weights.key_norm),
                   parts[2].unflatten(1, {shape.key_heads, -1}), batch, cache, shape.window);

  Tensor output = causal_attention(q, visible, batch.segments, shape.window, weights.sinks);
  if (shape.gated) {
    output = (output * at::sigmoid(widen(query_and_gate[1]))).to(projected.scalar_type());
  }
  return output.flatten(1);
}

}  // namespace

int64_t ring_rows(int64_t window) {
  return round_up(window - 1, kernels::kPageTokens) + kernels::kPageTokens;
}

VisibleKeys visible_keys(const Tensor& k, const Tensor& v, const Batch& batch,
                         const AttentionCache& cache, int64_t window) {
  const bool cached = cache.keys.defined();
  if (cached && window > 0) {
    return visible_in_rings(k, v, batch, cache, window);
  }
  if (cached) {
    cache.keys.index_copy_(0, batch.cache_rows, k);
    cache.values.index_copy_(0, batch.cache_rows, v);
  }
  if (!batch.key_rows.defined()) {
    return {k, v, batch.keys};
  }
  return {(cached ? cache.keys : k).index_select(0, batch.key_rows.indices()),
          (cached ? cache.values : v).index_select(0, batch.key_rows.indices()), batch.keys};
}

Tensor packed_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Segments& queries,
                        const Segments& keys, float scale) {
  int64_t width = std::max(q.size(2), v.size(2));
  const bool on_gpu_kernels =
      use_kernel("attention", q, width <= 256, "heads of width at most 256");
  width = on_gpu_kernels ? round_up(width, 64) : width;
  // Every implementation takes one width for all three, and divides the scores by its root.
  const auto padded = [width](const Tensor& x) {
    return x.size(2) == width ? x.contiguous() : at::constant_pad_nd(x, {0, width - x.size(2)});
  };
  const auto gain = static_cast<float>(scale * std::sqrt(width));
  const Tensor scaled = padded(gain == 1 ? q : q * gain);
  const Batch batch = {.segments = queries, .keys = keys};
  Tensor output;
  if (!on_gpu_kernels) {
    output = cpu::takes(q) ? cpu::packed_attention(scaled, padded(k), padded(v), batch)
                           : causal_attention(scaled, {padded(k), padded(v), keys}, queries);
  } else if constexpr (kCudaBuilt) {
    output = cuda::packed_attention(scaled, padded(k), padded(v), batch);
  }
  return output.narrow(2, 0, v.size(2));
}

bool attention_has_kernels(const AttentionShape& shape, int64_t rope_pairs) {
  const bool width_fits = shape.width == 64 || shape.width == 128 || shape.width == 256;
  const bool rope_fits = rope_pairs >= 8 && (rope_pairs & (rope_pairs - 1)) == 0;
  return width_fits && rope_fits;
}

Tensor attention(const Tensor& projected, const AttentionWeights& weights,
                 const AttentionShape& shape, const Batch& batch, const AttentionCache& cache) {
  if constexpr (kCudaBuilt) {
    if (use_kernel("attention", projected,
                   attention_has_kernels(shape, weights.rope_frequencies.size(0)),
                   "heads of width 64, 128 or 256, and RoPE over 16, 32, 64, 128 or 256 columns")) {
      return cuda::attention(projected, weights, shape, batch, cache);
    }
  }
  if (cpu::takes(projected)) {
    return cpu::attention(projected, weights, shape, batch, cache);
  }
  return reference_attention(projected, weights, shape, batch, cache);
}

}  // namespace inphase::ops
