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

/// The keys that query i may select: `counts[i]` entries of `rows`, starting at `firsts[i]`. A
/// decode step knows neither on the host, so its `rows` are [queries, any], padded with -1.
struct Candidates {
  bool are_padded() const { return rows.dim() == 2; }

  /// The greatest count, but at least 1.
  int64_t most() const {
    return are_padded() ? rows.size(1) : std::max(std::ranges::max(counts), 1);
  }

  /// Int64 [queries, most]: every candidate, padded with -1.
  Tensor all() const;

  Tensor rows;  // int32
  std::vector<int32_t> firsts;
  std::vector<int32_t> counts;
};

/// Int64 [queries, up to `top_k`]: the best-scoring rows, unordered and padded with -1. Scores are
/// materialised for one tile of queries at a time.
Tensor top_k_keys(const IndexInputs& inputs, const Candidates& candidates, int64_t top_k);

/// The indexer's loss: KL(attention || softmax of index scores), over each query's selected keys.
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

/// The same for all queries, and candidates that are padded.
Tensor score_padded_candidates(const IndexInputs& inputs, const Tensor& rows);
}  // namespace cuda

}  // namespace inphase::ops
