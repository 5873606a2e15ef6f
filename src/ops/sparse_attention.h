#pragma once

#include "ops/top_k_keys.h"

namespace inphase::ops {

struct SparseAttentionOptions {
  int64_t value_width;  // a key's first columns are its value
  float scale;
  bool sum_heads = false;
};

struct SparseAttentionResult {
  Tensor output;     // [queries, heads, value width]
  Tensor head_sums;  // float32, shaped like the picks: summed over heads, without a gradient
};

/// Attention of q [queries, heads, width] over each query's selected keys, at least one each.
/// `sinks`, if defined, are float32 [heads] attention-sink logits. Time is proportional to queries
/// times picks, and the backward pass recomputes the probabilities.
SparseAttentionResult sparse_attention(const Tensor& q, const TopKKeys& keys, const Tensor& sinks,
                                       SparseAttentionOptions options);

}  // namespace inphase::ops
