#pragma once

#include "ops/attention.h"
#include "parallel/rank_group.h"

namespace inphase {

/// Ulysses-style context parallelism: an all-to-all swaps each rank's rows of all heads for all
/// rows of some heads, which balances the work wherever sequences begin. KV heads are replicated
/// where ranks share them. If the query heads do not divide evenly, the last head is repeated as
/// padding.
class HeadExchange {
 public:
  HeadExchange(const RankGroup& cp, const ops::AttentionShape& whole, at::Device device);

  int64_t ranks() const { return cp_.size(); }

  /// The shape of each rank's heads.
  const ops::AttentionShape& shape() const { return shape_; }

  /// From this rank's rows of the QKV projection to all rows of its heads.
  Tensor to_heads(const Tensor& projected) const;

  /// The inverse exchange, for the attention's output.
  Tensor to_rows(const Tensor& mixed) const;

  /// This rank's part of a vector that has a value for each query head.
  Tensor own_heads(const Tensor& values) const;

 private:
  RankGroup cp_;
  ops::AttentionShape shape_;
  int64_t mixed_columns_;
  Tensor own_heads_;  // int64
  Tensor slices_;     // int64: rank by rank, which head-wide slices of the projection it takes
};

}  // namespace inphase
