// Llama, and Mistral, Qwen2 and Qwen3, which differ from it only in a sliding window, biases, the
// norms of q and k, and experts.

#include <algorithm>

#include "core/error.h"
#include "models/family.h"

namespace inphase {
namespace {

ops::NormOptions read_norm(const ModelConfig& config) {
  return {.eps = static_cast<float>(config.text.number("rms_norm_eps", 1e-6))};
}

void refuse_sliding_windows(const ConfigFields& text) {
  const auto is_full = [](const std::string& type) { return type == "full_attention"; };
  const bool sliding = text.has("layer_types")
                           ? !std::ranges::all_of(text.texts("layer_types"), is_full)
                           : text.flag("use_sliding_window", false);
  require(!sliding, text.source(),
          " asks for sliding-window attention, which is not supported in this family");
}

Trunk build(const ModelConfig& config, const LayerContext& context, const std::string& prefix,
            const AttentionOptions& attention, DecoderOptions options = {}) {
  refuse_sliding_windows(config.text);
  options.norm = read_norm(config);
  return build_decoder(
      config, context, prefix, options, [&](int64_t /*layer*/, const std::string& name) {
        return std::make_unique<Attention>(context, name + ".self_attn", attention);
      });
}

AttentionOptions read_qwen3_attention(const ModelConfig& config, AttentionDefaults defaults) {
  AttentionOptions attention = read_attention(config, read_norm(config), defaults);
  attention.query_key_norm = true;
  attention.input_bias = attention.output_bias = config.text.flag("attention_bias", false);
  return attention;
}

}  // namespace

Trunk build_llama(const ModelConfig& config, const LayerContext& context,
                  const std::string& prefix) {
  AttentionOptions attention = read_attention(config, read_norm(config), {});
  attention.input_bias = attention.output_bias = config.text.flag("attention_bias", false);
  return build(config, context, prefix, attention,
               {.mlp_bias = config.text.flag("mlp_bias", false)});
}

Trunk build_mistral(const ModelConfig& config, const LayerContext& context,
                    const std::string& prefix) {
  AttentionOptions attention = read_attention(config, read_norm(config), {});
  attention.shape.window = config.text.size("sliding_window", 0);
  require(!config.text.has("layer_types"), config.text.source(),
          " has 'layer_types', but all layers of the type mistral have the same window");
  return build(config, context, prefix, attention);
}

Trunk build_qwen2(const ModelConfig& config, const LayerContext& context,
                  const std::string& prefix) {
  AttentionOptions attention = read_attention(config, read_norm(config), {});
  attention.input_bias = true;
  return build(config, context, prefix, attention);
}

Trunk build_qwen3(const ModelConfig& config, const LayerContext& context,
                  const std::string& prefix) {
  return build(config, context, prefix, read_qwen3_attention(config, {.head_width = 128}));
}

Trunk build_qwen3_moe(const ModelConfig& config, const LayerContext& context,
                      const std::string& prefix) {
  config.text.expect("use_sliding_window", false);  // in this family, it overrides layer_types
  MoeOptions moe = read_moe(config.text, "num_experts");
  moe.router.normalise = config.text.flag("norm_topk_prob", false);
  return build(config, context, prefix, read_qwen3_attention(config, {}),
               {.moe = moe, .sparse = read_qwen_sparse_layers(config)});
}

}  // namespace inphase
