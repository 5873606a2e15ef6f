#pragma once

#include "layers/block.h"
#include "layers/linear.h"

namespace inphase {

inline constexpr const char* kMtpTensor = "mtp.fc.weight";  // a tensor that every MTP head has

/// Qwen's multi-token prediction (MTP) head. From the hidden state at token t and the embedding of
/// token t + 1, it computes the hidden state from which the LM head predicts token t + 2.
class MtpHead {
 public:
  /// Makes the blocks of its one layer, whose tensor names start with `name`.
  using LayerBuilder = std::function<std::vector<Block>(const std::string& name)>;

  MtpHead(const LayerContext& context, ops::NormOptions norm, const LayerBuilder& build_layer);

  /// All of its parameters.
  const Unit& unit() const { return unit_; }

  /// `hidden` has been through the trunk's final norm, or is this head's own output a row earlier.
  Tensor forward(const Tensor& hidden, const Tensor& next_embeddings, ops::Batch batch,
                 const Cache* cache) const;

  /// [slots, hidden width]: where a sampler keeps the output for each sequence's latest row.
  const Tensor& latest_outputs(const Cache& cache) const { return cache.per_slot(latest_); }

  /// Where plain decode steps leave each token's `hidden`, for this head to catch up on.
  const Tensor& unread_inputs(const Cache& cache) const { return cache.per_token(unread_); }

 private:
  RmsNorm embedding_norm_;
  RmsNorm hidden_norm_;
  RmsNorm final_norm_;
  Linear merge_;
  Unit unit_;
  std::vector<Block> blocks_;
  size_t latest_;
  size_t unread_;
};

}  // namespace inphase
