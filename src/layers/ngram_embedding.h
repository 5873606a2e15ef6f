#pragma once

#include "layers/block.h"
#include "layers/lookback.h"
#include "layers/ngram_table.h"

namespace inphase {

/// Qwen4's per-layer embedding (PLE). It adds the embedding of the n-grams that end at a token to
/// each residual stream, gated by how well the two agree, and a dilated causal conv of that.
class NgramEmbedding {
 public:
  /// The norm's groups are the streams. The conv's taps are one n-gram apart.
  NgramEmbedding(const LayerContext& context, const std::string& name,
                 std::shared_ptr<NgramTable> table, ops::NormOptions norm, int64_t conv_taps);

  /// Takes and returns this rank's rows of the streams.
  Tensor forward(const Tensor& hidden, const ops::Batch& batch, const Cache* cache) const;

  bool has_decode_kernels() const { return width_ % 8 == 0; }
  void add_costs(BranchCosts& costs) const;

 private:
  Tensor stream_windows(const Lookback& lookback, int64_t length) const;
  Tensor embed(const Lookback& lookback, const Cache* cache) const;
  Tensor convolve(const Tensor& x, const Lookback& lookback, const Cache* cache) const;

  const Mesh* mesh_;
  std::shared_ptr<NgramTable> table_;
  int64_t streams_;
  int64_t width_;        // of one stream
  int64_t conv_length_;  // from the first tap to the last
  Linear keys_and_value_;
  RmsNorm key_norm_;
  RmsNorm query_norm_;
  RmsNorm conv_norm_;
  Parameter* conv_;
  size_t cached_tokens_;
  size_t cached_conv_inputs_;
};

}  // namespace inphase
