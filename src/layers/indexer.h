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

/// The query side of a sparse-attention indexer, and its loss; the attention layer supplies the
/// keys. Only this loss trains the indexer, and it trains nothing else. It is replicated under TP.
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

  /// Whether this pass trains the indexer. If not, its inputs need no autograd graph.
  bool learns(const ops::Batch& batch) const;

  /// Leaves the caller to apply RoPE to the queries, and to fill in the keys.
  ops::IndexInputs inputs(const Tensor& x, const Tensor& latent) const;

  Tensor pick(const ops::IndexInputs& inputs, const ops::Candidates& candidates) const {
    return ops::top_k_keys(inputs, candidates, shape_.top_k);
  }

  /// Returns `carrier` with the indexer's loss attached to its backward pass. `attention` is each
  /// selected key's probability, summed over this rank's heads.
  Tensor attach_loss(const Tensor& carrier, const ops::IndexInputs& inputs, const Tensor& picks,
                     const Tensor& attention, const ops::Batch& batch) const;

 private:
  IndexerShape shape_;
  RankGroup tp_;
  double loss_coef_;
  Linear queries_;
  Linear weights_;
};

}  // namespace inphase
