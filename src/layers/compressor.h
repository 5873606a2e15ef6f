#pragma once

#include "layers/block_table.h"
#include "layers/linear.h"
#include "layers/norm.h"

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
  ops::Candidates visible(const Lookback& lookback) const { return table_.visible(lookback); }

  int64_t projected_width() const { return input_.output_width(); }

 private:
  int64_t pooled_tokens() const { return options_.ratio * (options_.overlaps ? 2 : 1); }
  Tensor pool(const Tensor& projected, const Tensor& windows) const;
  Tensor make_entries(const Tensor& projected, const Tensor& windows,
                      const Tensor& last_positions) const;

  CompressorOptions options_;
  Linear input_;
  RmsNorm norm_;
  Parameter* position_bias_;
  Tensor rope_frequencies_;
  BlockTable table_;
};

}  // namespace inphase
