#pragma once

#include "ops/attention.h"
#include "parallel/rank_group.h"

namespace inphase {

/// Attention under CP. Ranks trade their rows of all heads for all rows of some heads, so each has
/// the same work wherever sequences begin. Key heads are copied where ranks share them, and where
/// the ranks do not divide the query heads, the last ranks repeat the last head.
class HeadExchange {
 public:
  HeadExchange(const RankGroup& cp, const ops::AttentionShape& whole, at::Device device);

  int64_t ranks() const { return cp_.size(); }

  /// Of the heads that each rank takes.
  const ops::AttentionShape& shape() const { return shape_; }

  /// From this rank's rows of the input projection.
  Tensor to_heads(const Tensor& projected) const;

  /// From the attention's output.
  Tensor to_rows(const Tensor& mixed) const;

 private:
  RankGroup cp_;
  ops::AttentionShape shape_;
  int64_t mixed_columns_;
  Tensor slices_;  // int64: rank by rank, which head-wide slices of the projection it takes
};

}  // namespace inphase
