#pragma once

#include "layers/head.h"
#include "layers/image_input.h"
#include "layers/sections.h"
#include "layers/value_head.h"
#include "models/family.h"

namespace inphase {

/// What a model predicts at each position: the next token or, for a critic, the return.
enum class Output { kTokens, kValues };

/// One rank's part of the one model that training, scoring, prefill and decode all run.
/// Constructing it declares the parameters; `ModelFolder::load` gives them memory and values.
class Model {
 public:
  /// `prefix` starts the trunk's tensor names, as in "model.". Refuses a mesh that does not fit.
  Model(ModelConfig config, const std::string& prefix, at::TensorOptions options,
        ops::Numerics numerics, LoraOptions lora = {}, Mesh mesh = {}, Tuning tuning = {},
        Output output = Output::kTokens);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  const ModelConfig& config() const { return config_; }
  const Mesh& mesh() const { return mesh_; }
  at::Device device() const { return parameters_.options().device(); }
  at::TensorOptions options() const { return parameters_.options(); }
  ops::Numerics numerics() const { return numerics_; }
  const LoraOptions& lora() const { return lora_; }
  const Tuning& tuning() const { return tuning_; }
  Parameters& parameters() { return parameters_; }
  const Parameters& parameters() const { return parameters_; }
  const CacheLayout& cache_layout() const { return cache_layout_; }

  const std::vector<Block>& blocks() const { return blocks_; }
  const Embedding& embedding() const { return *embedding_; }         // on the first stage
  const Head& head() const;                                          // on the last
  const ValueHead* value_head() const { return value_head_.get(); }  // or this in its place
  const MtpHead* mtp_head() const { return mtp_head_.get(); }        // if the tuning asks for it

  /// Whether the model takes images. Only the first stage has the tower.
  bool has_vision() const { return tuning_.vision != Vision::kNone; }

  /// Declares a frozen vision tower in a model that has none, and returns its parameters.
  Unit add_frozen_vision_tower();

  /// How many images this rank's tower has encoded, without those of backward passes.
  int64_t encoded_images() const { return image_input_ ? image_input_->encoded() : 0; }

  /// The whole model's router options. `experts` is 0 in a dense model.
  const RouterOptions& routing() const { return routing_; }
  /// The MoE layers of this pipeline stage.
  std::vector<const Moe*> moe_layers() const;

  /// Whether the whole model has indexers that a loss can train.
  bool has_indexers() const { return has_indexers_; }

  /// Those of this pipeline stage. `ModelFolder::open_tables` gives them their values.
  const std::vector<std::shared_ptr<NgramTable>>& ngram_tables() const { return ngram_tables_; }

  /// The total width of all residual streams.
  int64_t residual_width() const { return streams_ * config_.hidden_width; }

  /// The first block's input: the embedding, or what the stage before sends. In grad mode, it has a
  /// backward pass into a vision tower that learns, which with `recomputes_tower` keeps no
  /// activations.
  Tensor stage_input(const ops::Batch& batch, bool recomputes_tower = false) const;

  /// On the first stage: backpropagates the gradient of `stage_input` into the embedding.
  void accumulate_embedding_grad(const ops::Batch& batch, const Tensor& d_input) const;

  /// From the last block's output to the head's input for every row.
  Tensor head_input(const Tensor& hidden, const ops::Batch& batch) const;

  /// Returns the head's input, without gradients. Earlier pipeline stages send their output on, and
  /// return an undefined tensor.
  Tensor forward(const ops::Batch& batch, const Cache* cache) const;

  ops::Batch make_batch(const std::vector<ops::Span>& spans) const;

  /// A span that continues a sequence must start at a multiple of this many tokens.
  int64_t span_alignment() const;

  /// Whether a decode step runs wholly on kernels, with nothing read on the host.
  bool has_decode_kernels() const;

  /// Refuses a token outside the vocabulary. `owner` and `index` name the tokens in the message.
  void check_tokens(const Tokens& tokens, const char* owner, size_t index) const;

  /// Refuses images that the model cannot take, or that are not within the first `tokens` tokens.
  void check_images(const Images& images, int64_t tokens, const char* owner, size_t index) const;

 private:
  void add_vision_tower();
  void add_mtp_head(const Trunk& trunk);
  void check_numerics() const;
  void check_tuning(const Trunk& trunk) const;
  void check_lora_targets();

  ModelConfig config_;
  ops::Numerics numerics_;
  LoraOptions lora_;
  Mesh mesh_;
  Tuning tuning_;
  Parameters parameters_;
  CacheLayout cache_layout_;
  std::unique_ptr<Embedding> embedding_;
  std::unique_ptr<ImageInput> image_input_;
  int64_t image_token_side_ = 0;  // in pixels
  std::vector<Block> blocks_;
  RouterOptions routing_;
  bool has_indexers_;
  std::vector<std::shared_ptr<NgramTable>> ngram_tables_;
  int64_t streams_;
  double embedding_scale_;
  std::optional<HyperHead> collapse_;
  std::unique_ptr<RmsNorm> final_norm_;
  std::unique_ptr<Head> head_;
  std::unique_ptr<ValueHead> value_head_;
  std::unique_ptr<MtpHead> mtp_head_;
};

inline constexpr const char* kEmbeddingName = "embed_tokens.weight";
inline constexpr const char* kHeadName = "lm_head.weight";

}  // namespace inphase
