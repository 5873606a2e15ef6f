// Qwen3.5 dense: Gated DeltaNet layers, with gated attention in every few.

#include "core/error.h"
#include "layers/delta_net.h"
#include "models/family.h"

namespace inphase {
namespace {

/// For each layer, whether it is full attention.
std::vector<bool> read_layer_kinds(const ModelConfig& config) {
  const ConfigFields& text = config.text;
  std::vector<bool> full;
  if (!text.has("layer_types")) {
    const int64_t interval = text.size("full_attention_interval", 4);
    for (int64_t layer = 1; layer <= config.layers; ++layer) {
      full.push_back(layer % interval == 0);
    }
    return full;
  }
  for (const std::string& type : text.texts("layer_types")) {
    require(type == "full_attention" || type == "linear_attention", text.source(),
            ": 'layer_types' holds '", type, "'; use full_attention or linear_attention");
    full.push_back(type == "full_attention");
  }
  require(std::ssize(full) == config.layers, text.source(), ": 'layer_types' has ", full.size(),
          " entries, but num_hidden_layers is ", config.layers);
  return full;
}

ops::DeltaNetShape read_delta_net(const ConfigFields& text, float eps) {
  const ops::DeltaNetShape shape = {
      .key_heads = text.size("linear_num_key_heads", 16),
      .value_heads = text.size("linear_num_value_heads", 32),
      .key_width = text.size("linear_key_head_dim", 128),
      .value_width = text.size("linear_value_head_dim", 128),
      .conv_width = text.size("linear_conv_kernel_dim", 4),
      .eps = eps,
  };
  if (shape.value_heads % shape.key_heads != 0) {
    text.reject("linear_num_value_heads",
                c10::str("a multiple of linear_num_key_heads, ", shape.key_heads));
  }
  return shape;
}

}  // namespace

Trunk build_qwen3_5(const ModelConfig& config, const LayerContext& context,
                    const std::string& prefix) {
  // Every norm but the one inside Gated DeltaNet scales by 1 + weight.
  const ops::NormOptions norm = {
      .eps = static_cast<float>(config.text.number("rms_norm_eps", 1e-6)), .weight_offset = 1.0F};
  const ops::DeltaNetShape delta_net = read_delta_net(config.text, norm.eps);
  const std::vector<bool> full = read_layer_kinds(config);

  // For text, the multimodal RoPE of this family is the plain one.
  AttentionOptions attention =
      read_attention(config, norm, {.head_width = 256, .rotary_share = 0.25});
  attention.shape.gated = true;
  attention.query_key_norm = true;
  attention.input_bias = attention.output_bias = config.text.flag("attention_bias", false);

  const auto mixer = [&](int64_t layer, const std::string& name) -> std::unique_ptr<Branch> {
    if (full[layer]) {
      return std::make_unique<Attention>(context, name + ".self_attn", attention);
    }
    return std::make_unique<DeltaNet>(context, name + ".linear_attn", delta_net);
  };
  return build_decoder(config, context, prefix, {.norm = norm}, mixer);
}

}  // namespace inphase
