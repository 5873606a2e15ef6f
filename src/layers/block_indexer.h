#pragma once

#include "layers/block.h"
#include "layers/block_table.h"

namespace inphase {

struct BlockIndexerShape {
  int64_t heads;
  int64_t width;
  int64_t ratio;  // tokens in a block; it divides a page
  int64_t top_k;  // blocks
};

/// Qwen4's indexer, which picks the blocks of tokens that a query attends to. A block's key is the
/// mean of its tokens', and its score the sum over heads of ReLU(query . key). It gets no gradient.
class BlockIndexer {
 public:
  BlockIndexer(const LayerContext& context, const std::string& name, BlockIndexerShape shape,
               ops::NormOptions norm);

  /// The `picks` of `ops::picked_attention`, for the rows of all CP ranks. Undefined if every row
  /// attends to all of its past.
  Tensor pick(const Tensor& x, const ops::Batch& batch, const Cache* cache,
              const Tensor& rope_frequencies, float rope_magnitude) const;

  bool has_decode_kernels() const { return shape_.width % 8 == 0; }

  /// Those of sequences that outgrow the picks.
  void add_costs(BranchCosts& costs, int64_t key_heads, int64_t value_bytes) const;

 private:
  int64_t most_picks() const { return (shape_.top_k + 1) * shape_.ratio; }

  BlockIndexerShape shape_;
  RankGroup cp_;
  Linear projection_;
  RmsNorm query_norm_;
  RmsNorm key_norm_;
  BlockTable table_;
};

}  // namespace inphase
