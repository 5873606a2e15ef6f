#pragma once

#include "layers/linear.h"
#include "ops/batch.h"
#include "ops/indexer.h"

namespace inphase {

struct IndexerShape {
  int64_t heads;
  int64_t width;
  int64_t top_k;
};

/// The queries' side of an indexer, and its loss; its keys are the attention layer's to make. Only
/// this loss trains an indexer, and it trains nothing else. Every rank of TP has all of it.
class Indexer {
 public:
  struct Names {
    std::string queries;
    std::string weights;
  };

  Indexer(const LayerContext& context, const Names& names, int64_t latent_width,
          IndexerShape shape);

  /// For all of an indexer's linear layers.
  static Linear::Options linear_options(const LayerContext& context);

  /// Whether this pass trains it. Otherwise its inputs need no graph.
  bool learns(const ops::Batch& batch) const;

  /// With queries that are not yet rotated, and no keys.
  ops::IndexInputs inputs(const Tensor& x, const Tensor& latent) const;

  Tensor pick(const ops::IndexInputs& inputs, const ops::Candidates& candidates) const {
    return ops::top_k_keys(inputs, candidates, shape_.top_k);
  }

  /// Returns `carrier`, with the loss hung on it. `attention` is what this rank's heads together
  /// gave each pick.
  Tensor teach(const Tensor& carrier, const ops::IndexInputs& inputs, const Tensor& picks,
               const Tensor& attention, const ops::Batch& batch) const;

 private:
  IndexerShape shape_;
  RankGroup tp_;
  double loss_coef_;
  Linear queries_;
  Linear weights_;
};

}  // namespace inphase
