#pragma once

#include "layers/block.h"
#include "layers/grouped_linear.h"
#include "layers/indexer.h"
#include "layers/lookback.h"
#include "ops/rope.h"

namespace inphase {

struct MlaOptions {
  int64_t heads;
  int64_t query_rank;
  int64_t key_rank;
  int64_t plain_width;  // the columns of a query that RoPE leaves alone
  int64_t rope_width;   // and those that it rotates
  int64_t value_width;
  float scale;
  std::vector<float> rope_frequencies;
  float rope_magnitude;
  IndexerShape indexer;
};

/// DeepSeek-V3.2's multi-head latent attention (MLA). A token's keys and values for all heads are
/// projections of one latent. So each head's query is projected back instead, and attends to the
/// latents themselves: to the top-k that the indexer picks.
class Mla : public Branch {
 public:
  Mla(const LayerContext& context, const std::string& name, const MlaOptions& options);

  Tensor forward(BranchEnds& ends, const ops::Batch& batch, const Cache* cache) const override;
  bool has_decode_kernels() const override;
  bool can_be_exact() const override { return false; }
  BranchCosts costs() const override;

 private:
  Tensor make_queries(const Tensor& latent, const ops::RopeRotation& rope) const;
  Tensor make_index_keys(const Tensor& x, const ops::RopeRotation& rope) const;

  MlaOptions options_;
  int64_t heads_;  // of this rank of TP
  RankGroup cp_;
  Linear input_;
  RmsNorm query_norm_;
  RmsNorm key_norm_;
  Linear queries_;
  GroupedLinear expansion_;
  Linear output_;
  Indexer indexer_;
  Linear index_keys_;
  Parameter* index_norm_weight_;
  Parameter* index_norm_bias_;
  Tensor rope_frequencies_;
  size_t cached_keys_;
  size_t cached_index_keys_;
};

}  // namespace inphase
