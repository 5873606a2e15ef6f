#pragma once

#include <cmath>

#include "ops/batch.h"
#include "ops/delta_rule.h"

namespace inphase::ops {

/// The columns of a Gated DeltaNet layer's input projection are q, k, v, z, b and a, in that order,
/// then any padding. The conv runs over the first three.
struct DeltaNetShape {
  int64_t key_heads;
  int64_t value_heads;
  int64_t key_width;
  int64_t value_width;
  int64_t conv_width;
  float eps;
  bool sigmoid_gate = false;  // z gates the output through a sigmoid, and not SiLU

  int64_t key_columns() const { return key_heads * key_width; }
  int64_t value_columns() const { return value_heads * value_width; }
  int64_t conv_columns() const { return 2 * key_columns() + value_columns(); }
  int64_t first_gate_column() const { return conv_columns() + value_columns(); }
  float query_scale() const { return static_cast<float>(1.0 / std::sqrt(key_width)); }

  bool has_kernels() const { return key_width == 128 && value_width == 128 && conv_width == 4; }
};

/// All float32.
struct DeltaNetWeights {
  Tensor conv;     // [conv columns, 1, conv width]
  Tensor a_log;    // [value heads]
  Tensor dt_bias;  // [value heads]
  Tensor norm;     // [value width]
};

/// What a sampler keeps of each sequence; undefined without a cache.
struct DeltaNetCache {
  Tensor windows;  // [slots, conv width, conv columns]: the latest inputs of the conv
  Tensor states;   // float32 [slots, value heads, value width, key width]
  Tensor recent;   // float32 [slots, value heads, ...]: a struct of kernels/delta_recent.h for each
};

/// Everything between a Gated DeltaNet layer's two projections: causal conv with SiLU, the gates,
/// the delta rule and the gated norm. It is one op so that its backward kernels can each fill their
/// columns of one gradient. Returns [rows, value columns], and updates the cache.
Tensor delta_net(const Tensor& projected, const DeltaNetWeights& weights,
                 const DeltaNetShape& shape, const Batch& batch, const DeltaNetCache& cache);

/// The steps of `delta_net` before and after the rule, for a caller that brings the state itself.
/// `batch.history_rows` are rows of `history`.
DeltaRuleInputs delta_net_inputs(const Tensor& projected, const Tensor& history,
                                 const DeltaNetWeights& weights, const DeltaNetShape& shape,
                                 const Batch& batch);
Tensor delta_net_output(const Tensor& mixed, const Tensor& projected,
                        const DeltaNetWeights& weights, const DeltaNetShape& shape);

/// Stores the last conv inputs of each segment in its slot's window.
void store_conv_windows(const Tensor& conv_inputs, const Batch& batch, const Tensor& windows);

/// Takes how many guesses were right, as int64 [sequences], and brings each layer's state to where
/// plain steps over the rows that stand would have left it.
void commit_drafts(const Drafts& drafts, const Tensor& right);

namespace reference {

/// SiLU of a causal depthwise conv over x [rows, columns]. Each segment's first rows look back on
/// `history_rows` of `history`, as Batch describes them.
Tensor causal_conv(const Tensor& x, const Tensor& weight, const Segments& segments,
                   const Tensor& history, const Tensor& history_rows);

}  // namespace reference

namespace cuda {
Tensor delta_net(const Tensor& projected, const DeltaNetWeights& weights,
                 const DeltaNetShape& shape, const Batch& batch, const DeltaNetCache& cache);

void commit_drafts(const Drafts& drafts, const Tensor& right);

/// The conv's output, g and beta.
Tensors conv_and_gates(const Tensor& projected, const Tensor& history,
                       const DeltaNetWeights& weights, const DeltaNetShape& shape,
                       const Batch& batch);
Tensor gated_norm(const Tensor& mixed, const Tensor& projected, const DeltaNetWeights& weights,
                  const DeltaNetShape& shape);
}  // namespace cuda

}  // namespace inphase::ops
