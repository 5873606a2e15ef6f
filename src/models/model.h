#pragma once

#include "layers/head.h"
#include "models/family.h"

namespace inphase {

/// The one model that training, scoring, prefill and decode all run. Constructing it declares the
/// parameters; `load_model` gives them memory and values.
class Model {
 public:
  /// `prefix` starts the trunk's tensor names, as in "model.".
  Model(ModelConfig config, const std::string& prefix, at::TensorOptions options,
        ops::Numerics numerics, LoraOptions lora = {});
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  const ModelConfig& config() const { return config_; }
  at::Device device() const { return parameters_.options().device(); }
  ops::Numerics numerics() const { return numerics_; }
  const LoraOptions& lora() const { return lora_; }
  Parameters& parameters() { return parameters_; }
  const CacheLayout& cache_layout() const { return cache_layout_; }

  const std::vector<Block>& blocks() const { return trunk_.blocks; }
  const RmsNorm& final_norm() const { return final_norm_; }
  const Head& head() const { return head_; }

  Tensor embed(const Tensor& tokens) const;
  void accumulate_embedding_grad(const Tensor& tokens, const Tensor& d_hidden) const;

  /// The head's input for every row of the batch, without gradients.
  Tensor forward(const ops::Batch& batch, const Cache* cache) const;

  ops::Batch make_batch(const std::vector<ops::Span>& spans) const;

  /// A span that continues a sequence must start at a multiple of this many tokens.
  int64_t span_alignment() const;

  /// Whether a decode step runs wholly on kernels, with nothing read on the host.
  bool has_decode_kernels() const;

  /// Refuses a token outside the vocabulary. `owner` and `index` name the tokens in the message.
  void check_tokens(const Tokens& tokens, const char* owner, size_t index) const;

 private:
  void check_lora_targets();

  ModelConfig config_;
  ops::Numerics numerics_;
  LoraOptions lora_;
  Parameters parameters_;
  CacheLayout cache_layout_;
  Parameter* embedding_;
  Trunk trunk_;
  RmsNorm final_norm_;
  Head head_;
};

inline constexpr const char* kEmbeddingName = "embed_tokens.weight";
inline constexpr const char* kHeadName = "lm_head.weight";

}  // namespace inphase
