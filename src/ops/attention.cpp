#include "ops/attention.h"

#include <cmath>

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
Tensor causal_mask(const PaddedGroup& queries, const PaddedGroup& keys) {
  const auto indices = [](const PaddedGroup& group) {
    return at::arange(group.rows.size(1), group.rows.options());
  };
  const Tensor past = keys.valid.sum(1, /*keepdim=*/true) - queries.valid.sum(1, /*keepdim=*/true);
  return (indices(keys) <= (indices(queries) + past).unsqueeze(2)).unsqueeze(1);
}

Tensor causal_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Batch& batch) {
  std::vector<PaddedGroup> groups;
  Tensors outputs;
  for (const auto& members : group_by_length(batch.segments)) {
    const PaddedGroup& queries =
        groups.emplace_back(pad_segments(batch.segments, members, q.device()));
    const PaddedGroup keys = pad_segments(batch.keys, members, q.device());
    std::optional<Tensor> mask;
    if (batch.keys.rows() > batch.segments.rows()) {
      mask = causal_mask(queries, keys);
    }
    const Tensor output = at::scaled_dot_product_attention(
        queries.gather(q).transpose(1, 2), keys.gather(k).transpose(1, 2),
        keys.gather(v).transpose(1, 2), mask, /*dropout_p=*/0.0, /*is_causal=*/!mask.has_value(),
        /*scale=*/std::nullopt, /*enable_gqa=*/true);
    outputs.push_back(output.transpose(1, 2));
  }
  return unpad(batch.segments, groups, outputs);
}

Tensor reference_attention(const Tensor& projected, const AttentionWeights& weights,
                           const AttentionShape& shape, const Batch& batch,
                           const AttentionCache& cache) {
  const Tensors parts = projected.split_with_sizes(
      {shape.query_columns(), shape.key_columns(), shape.key_columns()}, 1);
  const Tensors query_and_gate =
      parts[0].unflatten(1, {shape.query_heads, -1, shape.width}).unbind(2);

  // The product is rounded to float32, as in the implementations these models were trained with.
  const Tensor angles = at::outer(batch.positions.to(at::kFloat), weights.rope_frequencies);
  const auto prepare = [&](const Tensor& heads, const Tensor& norm) {
    const Tensor x = norm.defined() ? reference::rms_norm(heads, norm, shape.norm) : widen(heads);
    return rotate(x, angles.to(x.scalar_type()).unsqueeze(1), shape.rope_magnitude)
        .to(projected.scalar_type());
  };
  const Tensor q = prepare(query_and_gate[0], weights.query_norm);
  const auto [k, v] = visible_keys_and_values(
      prepare(parts[1].unflatten(1, {shape.key_heads, -1}), weights.key_norm),
      parts[2].unflatten(1, {shape.key_heads, -1}), batch, cache);

  Tensor output = causal_attention(q, k, v, batch);
  if (shape.gated) {
    output = (output * at::sigmoid(widen(query_and_gate[1]))).to(projected.scalar_type());
  }
  return output.flatten(1);
}

}  // namespace

std::pair<Tensor, Tensor> visible_keys_and_values(const Tensor& k, const Tensor& v,
                                                  const Batch& batch, const AttentionCache& cache) {
  const bool cached = cache.keys.defined();
  if (cached) {
    cache.keys.index_copy_(0, batch.cache_rows, k);
    cache.values.index_copy_(0, batch.cache_rows, v);
  }
  if (!batch.key_rows.defined()) {
    return {k, v};
  }
  return {(cached ? cache.keys : k).index_select(0, batch.key_rows.indices()),
          (cached ? cache.values : v).index_select(0, batch.key_rows.indices())};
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
                           : causal_attention(scaled, padded(k), padded(v), batch);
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
