#pragma once

#include "layers/block.h"
#include "layers/compressor.h"
#include "layers/grouped_linear.h"
#include "layers/indexer.h"
#include "ops/rope.h"

namespace inphase {

struct CompressedAttentionOptions {
  int64_t heads;
  int64_t width;
  int64_t query_rank;
  int64_t window;
  int64_t output_groups;
  int64_t output_rank;  // of each group
  ops::NormOptions norm;
  std::vector<float> rope_frequencies;
  float rope_magnitude = 1;

  int64_t ratio = 0;                    // tokens for each compressed entry; 0 for none
  std::optional<IndexerShape> indexer;  // picks among entries, which then overlap; else all count
};

/// DeepSeek-V4's attention, to the latest tokens and to compressed entries of all earlier ones.
/// All heads share one key, which is also the value, and each has a sink.
class CompressedAttention : public Branch {
 public:
  CompressedAttention(const LayerContext& context, const std::string& name,
                      const CompressedAttentionOptions& options);

  Tensor forward(BranchEnds& ends, const ops::Batch& batch, const Cache* cache) const override;
  bool has_decode_kernels() const override;
  bool can_be_exact() const override { return false; }
  BranchCosts costs() const override;

 private:
  struct Selector {
    Indexer indexer;
    Compressor keys;
  };

  /// The entries that each row attends to.
  struct Entries {
    Tensor table;
    Tensor picks;  // undefined if no row sees any
    ops::IndexInputs index;
  };

  Tensor make_queries(const Tensor& latent, const ops::RopeRotation& rope) const;
  Entries find_entries(const Tensor& x, const Tensor& latent, const ops::RopeRotation& rope,
                       const Lookback& lookback, const Cache* cache, bool teaches) const;

  CompressedAttentionOptions options_;
  int64_t groups_;  // of this rank of TP
  int64_t heads_;   // the same
  RankGroup cp_;
  Linear input_;
  RmsNorm query_norm_;
  RmsNorm key_norm_;
  Linear queries_;
  GroupedLinear grouped_output_;
  Linear output_;
  Parameter* sinks_;
  std::optional<Compressor> compressor_;
  std::optional<Selector> selector_;
  Tensor rope_frequencies_;
  size_t cached_window_;
};

}  // namespace inphase
