#pragma once

#include "ops/batch.h"
#include "ops/norm.h"

namespace inphase::ops {

/// The columns of an attention layer's input projection are the query heads, the key heads and the
/// value heads. In a gated layer each query head is followed by its gate.
struct AttentionShape {
  int64_t query_heads;
  int64_t key_heads;
  int64_t width;
  bool gated = false;
  NormOptions norm;
  float rope_magnitude = 1.0F;
  int64_t window = 0;  // if not 0, a query sees only this many keys, its own included

  int64_t query_columns() const { return query_heads * width * (gated ? 2 : 1); }
  int64_t key_columns() const { return key_heads * width; }
};

/// All float32.
struct AttentionWeights {
  Tensor query_norm;  // [width]; both norms are undefined in a model without them
  Tensor key_norm;
  Tensor rope_frequencies;  // [pairs]: rotate-half RoPE over a head's first 2 * pairs columns
  Tensor sinks;  // [query heads], if defined: a logit that adds only to the softmax's denominator
};

/// Each [cache rows, key heads, width]; undefined without a cache. A layer with a window has a ring
/// for each slot instead, [slots, ring rows, key heads, width], indexed by position modulo its
/// rows.
struct AttentionCache {
  Tensor keys;
  Tensor values;
};

/// Everything between an attention layer's two projections: the norms of q and k, RoPE, causal
/// attention and the output gate. Returns [rows, query heads * width], and updates the cache.
Tensor attention(const Tensor& projected, const AttentionWeights& weights,
                 const AttentionShape& shape, const Batch& batch, const AttentionCache& cache);

/// Causal attention alone, on tensors [rows, heads, width]. Values may be narrower than queries and
/// keys. A segment's queries are the last of its keys' tokens.
Tensor packed_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Segments& queries,
                        const Segments& keys, float scale);

bool attention_has_kernels(const AttentionShape& shape, int64_t rope_pairs);

/// The rows of a ring for this window: whole pages, with room for the guesses of a speculative
/// step.
int64_t ring_rows(int64_t window);

struct VisibleKeys {
  Tensor keys;
  Tensor values;
  Segments segments;
};

/// Stores the batch's own keys and values in the cache, if there is one, and returns those that its
/// segments attend to.
VisibleKeys visible_keys(const Tensor& k, const Tensor& v, const Batch& batch,
                         const AttentionCache& cache, int64_t window);

namespace cuda {
Tensor attention(const Tensor& projected, const AttentionWeights& weights,
                 const AttentionShape& shape, const Batch& batch, const AttentionCache& cache);
Tensor packed_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Batch& batch);
}  // namespace cuda

}  // namespace inphase::ops
