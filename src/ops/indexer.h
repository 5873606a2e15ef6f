#pragma once

#include "ops/top_k_keys.h"

// DeepSeek's indexer, which picks the keys of sparse attention. It scores a key by the weighted sum
// over its heads of ReLU(query . key).
namespace inphase::ops {

struct IndexInputs {
  Tensor queries;  // [queries, heads, width]
  Tensor weights;  // float32 [queries, heads]
  Tensor keys;     // [rows, width]
};

/// The keys that each query may pick from: `counts[i]` of `rows`, from `firsts[i]` on.
struct Candidates {
  /// The greatest count, but at least 1.
  int64_t most() const { return std::max(std::ranges::max(counts), 1); }

  /// Int64 [queries, most]: all of them, then -1.
  Tensor all() const;

  Tensor rows;  // int32
  std::vector<int32_t> firsts;
  std::vector<int32_t> counts;
};

/// Int64 [queries, up to `top_k`]: the rows with the best scores, in no order, then -1. Scores
/// exist for a few queries at a time.
Tensor top_k_keys(const IndexInputs& inputs, const Candidates& candidates, int64_t top_k);

/// The loss that teaches an indexer: over each query's picks, the KL divergence from the attention
/// that they got to the softmax of their scores.
struct IndexLoss {
  Tensor picks;
  Tensor attention;  // float32, like the picks; each row is normalised here
  Tensor shares;     // float32 [queries]: each one's weight in the loss
  double coefficient;
  Tensor sum;  // float32 [1]: the backward pass adds the loss here, without the coefficient
};

/// Returns `carrier`, whose backward pass now also gives the inputs the gradient of the loss.
Tensor attach_index_loss(const Tensor& carrier, const IndexInputs& inputs, const IndexLoss& loss);

namespace cuda {
/// Float32 [the tile's queries, `width`]; undefined past each one's candidates.
Tensor score_candidates(const IndexInputs& inputs, const Candidates& candidates, QueryTile tile,
                        int64_t width);
}  // namespace cuda

}  // namespace inphase::ops
