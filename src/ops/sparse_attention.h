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
  Tensor head_sums;  // float32, like the picks: the probabilities of all heads, without a gradient
};

/// Softmax attention of q [queries, heads, width] to the keys that each query has picked, of which
/// there must be one at least. `sinks`, if defined, are float32 [heads]: logits with no value.
/// Time follows queries times picks, and only the output is kept for the backward pass.
SparseAttentionResult sparse_attention(const Tensor& q, const TopKKeys& keys, const Tensor& sinks,
                                       SparseAttentionOptions options);

}  // namespace inphase::ops
