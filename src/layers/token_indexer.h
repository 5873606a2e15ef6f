#pragma once

#include "layers/indexer.h"
#include "layers/lookback.h"
#include "ops/rope.h"

namespace inphase {

struct TokenIndexerOptions {
  IndexerShape shape;
  bool interleaved_rope;  // over a head's first columns either way
};

/// DeepSeek-V3.2's indexer, which has a key for each token.
class TokenIndexer : public Indexer {
 public:
  TokenIndexer(const LayerContext& context, const std::string& name, int64_t latent_width,
               int64_t rope_width, TokenIndexerOptions options);

  /// The queries, and the table of keys with this rank's rows in it.
  ops::IndexInputs all_inputs(const Tensor& x, const Tensor& latent, const ops::RopeRotation& rope,
                              const Lookback& lookback, const Cache* cache) const;

 private:
  Tensor rotate(const Tensor& x, const ops::RopeRotation& rope) const;

  int64_t rope_width_;
  bool interleaved_rope_;
  Linear keys_;
  Parameter* norm_weight_;
  Parameter* norm_bias_;
  size_t cached_keys_;
};

}  // namespace inphase
