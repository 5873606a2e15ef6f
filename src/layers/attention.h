#pragma once

#include "layers/block.h"
#include "layers/block_indexer.h"
#include "layers/head_exchange.h"
#include "layers/linear.h"
#include "layers/projection_norms.h"
#include "ops/attention.h"

namespace inphase {

struct AttentionOptions {
  ops::AttentionShape shape;
  std::vector<float> rope_frequencies;
  bool query_key_norm = false;    // of each head
  bool projection_norms = false;  // of all heads together
  bool sinks = false;
  bool input_bias = false;
  bool output_bias = false;
  std::optional<BlockIndexerShape> indexer;  // makes the attention block-sparse
};

/// Causal softmax attention with RoPE. Query heads may share key heads (GQA).
class Attention : public Branch {
 public:
  Attention(const LayerContext& context, const std::string& name, const AttentionOptions& options);

  Tensor forward(BranchEnds& ends, const ops::Batch& batch, const Cache* cache) const override;
  bool has_decode_kernels() const override;
  bool can_be_exact() const override {
    return !indexer_ && shape_.window == 0 && sinks_ == nullptr;
  }
  BranchCosts costs() const override;

 private:
  ops::AttentionShape shape_;  // of this rank of TP
  HeadExchange exchange_;
  Linear input_;
  Linear output_;
  Parameter* query_norm_ = nullptr;
  Parameter* key_norm_ = nullptr;
  Parameter* sinks_ = nullptr;
  std::optional<ProjectionNorms> projection_norms_;
  std::optional<BlockIndexer> indexer_;
  int64_t value_bytes_;
  Tensor rope_frequencies_;
  size_t keys_;
  size_t values_;
};

}  // namespace inphase
