#pragma once

#include <functional>

#include "layers/attention.h"
#include "layers/block.h"
#include "models/config.h"

namespace inphase {

/// What a family makes of a config: this stage's blocks between the embedding and the head.
struct Trunk {
  std::vector<Block> blocks;
  ops::NormOptions final_norm;
};

/// `prefix` starts the name of every tensor of the trunk.
using TrunkBuilder = Trunk (*)(const ModelConfig& config, const LayerContext& context,
                               const std::string& prefix);

/// Refuses an unknown type, and lists the known ones. `source` names the config in the message.
TrunkBuilder find_family(const std::string& model_type, const std::string& source);

Trunk build_llama(const ModelConfig& config, const LayerContext& context,
                  const std::string& prefix);
Trunk build_qwen2(const ModelConfig& config, const LayerContext& context,
                  const std::string& prefix);
Trunk build_qwen3(const ModelConfig& config, const LayerContext& context,
                  const std::string& prefix);
Trunk build_qwen3_5(const ModelConfig& config, const LayerContext& context,
                    const std::string& prefix);

// Parts that families share.

struct AttentionDefaults {
  std::optional<int64_t> head_width;  // otherwise the hidden width over the heads
  double rotary_share = 1.0;
};

/// The heads, their norm and RoPE. Biases and gates are the family's to add.
AttentionOptions read_attention(const ModelConfig& config, ops::NormOptions norm,
                                AttentionDefaults defaults);

struct DecoderOptions {
  ops::NormOptions norm;
  bool mlp_bias = false;
};

/// Makes the sequence mixer of one layer, whose tensor names start with `name`.
using MixerBuilder = std::function<std::unique_ptr<Branch>(int64_t layer, const std::string& name)>;

/// Layers of a sequence mixer and a SwiGLU network, under the usual Hugging Face names.
Trunk build_decoder(const ModelConfig& config, const LayerContext& context,
                    const std::string& prefix, DecoderOptions options, const MixerBuilder& mixer);

}  // namespace inphase
