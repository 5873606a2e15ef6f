#pragma once

#include <functional>

#include "layers/attention.h"
#include "layers/block.h"
#include "layers/hyper_connection.h"
#include "layers/moe.h"
#include "layers/mtp_head.h"
#include "layers/ngram_table.h"
#include "models/config.h"

namespace inphase {

/// What a family builds from a config: this pipeline stage's blocks, without embedding and head.
struct Trunk {
  std::vector<Block> blocks;
  std::vector<std::shared_ptr<NgramTable>> ngram_tables;
  std::optional<ops::NormOptions> final_norm;  // none if the last block makes the head's input

  // These describe the whole model, not only this stage:
  double embedding_scale = 1;
  StreamOptions residual;
  RouterOptions routing;  // with no experts in a dense model
  bool has_indexers = false;

  /// Declares the MTP head. Empty if the family has none that we run.
  std::function<MtpHead(const LayerContext& context)> build_mtp_head;
};

/// `prefix` starts the name of every tensor of the trunk.
using TrunkBuilder = Trunk (*)(const ModelConfig& config, const LayerContext& context,
                               const std::string& prefix);

struct Family {
  TrunkBuilder build;

  /// Maps any published spelling of a tensor's name to transformers' module name, which the engine
  /// uses. Null if there is only one spelling.
  std::string (*respell)(const std::string& name) = nullptr;

  /// Maps our name for an expert's linear layer to the one that transformers loads. Null if they
  /// are the same.
  std::string (*spell_expert)(const std::string& module) = nullptr;

  /// JSON: what transformers assumes for keys that published configs leave out.
  const char* defaults = "{}";
};

/// Refuses an unknown type, and lists the known ones. `source` names the config in the message.
Family find_family(const std::string& model_type, const std::string& source);

using FamilyBuilder = std::remove_pointer_t<TrunkBuilder>;
FamilyBuilder build_llama, build_mistral, build_qwen2, build_qwen3, build_qwen3_moe;
FamilyBuilder build_qwen3_5, build_qwen3_5_moe, build_qwen3_next;
FamilyBuilder build_qwen4;
FamilyBuilder build_deepseek_v3, build_deepseek_v32, build_deepseek_v4;
FamilyBuilder build_glm4_moe, build_glm4_moe_lite, build_glm_moe_dsa;
FamilyBuilder build_gemma3, build_gpt_oss, build_minimax_m2;

std::string respell_minimax_m2(const std::string& name);
std::string spell_minimax_m2_expert(const std::string& module);
std::string respell_deepseek_v4(const std::string& name);
std::string spell_deepseek_v4_expert(const std::string& module);

// Parts that families share.

struct AttentionDefaults {
  std::optional<int64_t> head_width;  // otherwise the hidden width over the heads
  double rotary_share = 1.0;
};

/// The heads, their norm and RoPE. Biases and gates are the family's to add.
AttentionOptions read_attention(const ModelConfig& config, ops::NormOptions norm,
                                AttentionDefaults defaults);

/// The sizes of the experts and their number. Scoring and sharing are the family's to add.
MoeOptions read_moe(const ConfigFields& text, const std::string& count_key,
                    const std::string& width_key = "moe_intermediate_size");

/// For each layer, whether Qwen's configs give it experts.
std::vector<bool> read_qwen_sparse_layers(const ModelConfig& config);

/// For each layer, the index in `known` of its entry in the list `key`.
std::vector<int64_t> read_layer_types(const ModelConfig& config, const std::string& key,
                                      const std::vector<std::string>& known);

/// For each layer, its sliding window or 0. Without `layer_types`, every `period`th layer has none.
std::vector<int64_t> read_windows(const ModelConfig& config, int64_t period);

/// The layers of this stage of a pipeline. If there are `starts`, a stage begins at one of those.
Range own_layers(const ModelConfig& config, const Mesh& mesh, std::vector<int64_t> starts = {});

void require_silu(const ModelConfig& config);

struct DecoderOptions {
  ops::NormOptions norm;
  bool mlp_bias = false;
  MoeOptions moe;
  std::vector<bool> sparse;           // for each layer, whether it is MoE; empty for none
  std::vector<int64_t> stage_starts;  // the layers at which a stage may begin; empty for all
};

/// Makes the sequence mixer of one layer, whose tensor names start with `name`.
using MixerBuilder = std::function<std::unique_ptr<Branch>(int64_t layer, const std::string& name)>;

/// One layer's two blocks. The mixer comes from a callback, so that its parameters are declared
/// after its norm's.
std::vector<Block> build_layer(const ModelConfig& config, const LayerContext& context,
                               const std::string& name, int64_t layer,
                               const DecoderOptions& options, const MixerBuilder& mixer);

/// Layers of a sequence mixer and a SwiGLU network or experts, under the usual Hugging Face names.
Trunk build_decoder(const ModelConfig& config, const LayerContext& context,
                    const std::string& prefix, const DecoderOptions& options,
                    const MixerBuilder& mixer);

}  // namespace inphase
