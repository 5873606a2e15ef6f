#pragma once

#include "layers/block.h"
#include "ops/attention.h"

namespace inphase {

/// One RMSNorm over all of a token's query heads together, and one over its key heads. TP splits
/// the heads, so its ranks add up their sums of squares.
class ProjectionNorms {
 public:
  /// `keys` is how TP splits the keys' columns.
  ProjectionNorms(const LayerContext& context, const std::string& name,
                  const ops::AttentionShape& whole, const Split& keys);

  /// From and to the layer's input projection.
  Tensor forward(const Tensor& projected) const;

  void add_costs(BranchCosts& costs) const;

 private:
  RankGroup tp_;
  ops::NormOptions options_;
  Parameter* query_weight_;
  Parameter* key_weight_;
};

}  // namespace inphase
