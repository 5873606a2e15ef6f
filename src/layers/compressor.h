#pragma once

#include "layers/linear.h"
#include "layers/lookback.h"
#include "layers/norm.h"
#include "ops/indexer.h"

namespace inphase {

struct CompressorOptions {
  int64_t ratio;  // tokens for each entry
  bool overlaps;  // an entry also pools the block of tokens before its own
  int64_t width;
  ops::NormOptions norm;
  std::vector<float> rope_frequencies;
  float rope_magnitude;
};

/// Compresses each block of a sequence's tokens into one KV entry, by softmax pooling in each
/// column. A token sees the entries of the blocks that end at or before it.
class Compressor {
 public:
  Compressor(const LayerContext& context, const std::string& name, const CompressorOptions& options,
             Linear::Options linear);

  /// Returns the table of entries: the cache's if there is a cache, and otherwise the batch's,
  /// which may be empty.
  Tensor forward(const Tensor& x, const Lookback& lookback, const Cache* cache) const;

  /// The rows of that table that each of this rank's rows sees.
  ops::Candidates visible(const Lookback& lookback) const;

  int64_t projected_width() const { return input_.output_width(); }

 private:
  /// The blocks that end within a batch, in row order.
  struct Blocks {
    std::vector<int32_t> segments;
    std::vector<int32_t> last_positions;
    std::vector<int64_t> last_rows;
  };

  int64_t pooled_tokens() const { return options_.ratio * (options_.overlaps ? 2 : 1); }
  Blocks new_blocks(const Lookback& lookback) const;
  Tensor pool(const Tensor& projected, const Tensor& windows) const;
  Tensor make_entries(const Tensor& projected, const Tensor& windows,
                      const Tensor& last_positions) const;
  Tensor cache_rows_of(const Tensor& token_rows) const;

  CompressorOptions options_;
  int64_t tokens_per_cache_row_;
  Linear input_;
  RmsNorm norm_;
  Parameter* position_bias_;
  Tensor rope_frequencies_;
  size_t cached_recent_;
  size_t cached_entries_;
};

}  // namespace inphase
