#pragma once

#include "layers/block.h"
#include "layers/grouped_linear.h"
#include "layers/token_indexer.h"

namespace inphase {

struct MlaOptions {
  int64_t heads;
  int64_t query_rank;  // 0 if the queries are projected in one step
  int64_t key_rank;
  int64_t plain_width;  // the columns of a query that RoPE leaves alone
  int64_t rope_width;   // and those that it rotates
  int64_t value_width;
  float scale;
  std::vector<float> rope_frequencies;
  float rope_magnitude;

  // For sparse attention. A layer has an indexer, or reuses the picks of an earlier layer's.
  int64_t top_k = 0;
  std::optional<TokenIndexerOptions> indexer;
  std::optional<int64_t> shared_picks;  // the layer whose picks several use, if this is among them
};

/// DeepSeek's multi-head latent attention (MLA). A token's keys and values for all heads are
/// projections of one latent, which is all that is cached.
///
/// Sparse attention and decoding absorb those projections: each head's query is projected back
/// instead, and attends to the latents themselves. Dense attention over many rows is cheaper with
/// the keys and values expanded.
class Mla : public Branch {
 public:
  Mla(const LayerContext& context, const std::string& name, const MlaOptions& options);

  Tensor forward(BranchEnds& ends, const ops::Batch& batch, const Cache* cache) const override;
  bool has_decode_kernels() const override;
  bool can_be_exact() const override { return false; }
  BranchCosts costs() const override;

 private:
  /// A batch's queries [rows, heads, columns], and the table of latents with their RoPE keys.
  struct Heads {
    Tensor queries;
    Tensor keys;
  };

  Tensor absorbed_queries(const Heads& heads) const;
  Tensor attend_to_picks(const Heads& heads, const Tensor& picks, const ops::Batch& batch,
                         const ops::IndexInputs* student) const;
  Tensor attend_absorbed(const Heads& heads, const Lookback& lookback) const;
  Tensor attend_expanded(const Heads& heads, const ops::Batch& batch) const;

  MlaOptions options_;
  int64_t heads_;  // of this rank of TP
  RankGroup cp_;
  Linear input_;
  std::optional<RmsNorm> query_norm_;
  RmsNorm key_norm_;
  Linear queries_;
  GroupedLinear expansion_;
  Linear output_;
  std::optional<TokenIndexer> indexer_;
  Tensor rope_frequencies_;
  size_t cached_keys_;
};

}  // namespace inphase
