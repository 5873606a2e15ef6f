#pragma once

#include "kernels/types.h"

namespace inphase::kernels {

inline constexpr int kIndexHeads = 64;
inline constexpr int kIndexBlockQueries = 4;

/// A few consecutive queries, and the candidates that any of them sees.
struct IndexBlock {
  int32_t first_query;
  int32_t queries;
  int32_t first_candidate;
  int32_t candidates;
};

/// A candidate's score is the weighted sum over heads of ReLU(query . key).
struct IndexScores {
  Input queries;         // [queries * kIndexHeads, width]
  const float* weights;  // [queries, kIndexHeads]
  Input keys;
  const int32_t* candidates;  // rows of `keys`
  const IndexBlock* blocks;
  int block_count;
  int width;
  int first_query;  // the query of the first row of `scores`
  int most_candidates;
};

/// `scores` has `most_candidates` columns, and is undefined past each block's candidates.
void score_candidates(const IndexScores& op, float* scores, cudaStream_t stream);

}  // namespace inphase::kernels
