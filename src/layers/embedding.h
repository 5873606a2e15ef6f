#pragma once

#include "layers/context.h"

namespace inphase {

/// A matrix with a row for each token, as the embedding and the head have. TP splits its rows.
class Embedding {
 public:
  Embedding(const LayerContext& context, const std::string& name, int64_t vocabulary,
            bool on_both_ends, std::optional<int64_t> pad_id = std::nullopt);

  Parameter& weight() const { return *weight_; }
  int64_t vocabulary() const { return weight_->spec().sections.front().shape.front(); }
  Range own_tokens() const { return weight_->spec().sections.front().split.ranges.front(); }

  /// The most tokens that any rank holds. Only the last rank may hold fewer.
  int64_t tokens_per_rank() const { return tokens_per_rank_; }

  /// Each token's row on this rank, or -1.
  Tensor own_rows(const Tensor& tokens) const;

  /// This rank's rows of the residual stream. No gradient is recorded.
  Tensor embed(const Tensor& tokens) const;

  /// As in transformers, the padding token's row gets none. That row often still holds its initial
  /// zeros, where a norm is so steep that its gradient would drown all others.
  void accumulate_embedding_grad(const Tensor& tokens, const Tensor& d_stream) const;

 private:
  int64_t tokens_per_rank_;
  std::optional<int64_t> pad_id_;
  Parameter* weight_;
};

}  // namespace inphase
