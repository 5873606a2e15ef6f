// GLM's models with DeepSeek-V3's experts: GLM-4.5 with GQA, GLM-4.7-Flash with MLA, and GLM-5 with
// sparse MLA, in which a layer may reuse the picks of the one before it.

#include "models/deepseek.h"

namespace inphase {
namespace {

DecoderOptions read_glm_decoder(const ModelConfig& config, int64_t dense_layers, double scale) {
  return read_deepseek_decoder(config, {.norm_eps = 1e-5,
                                        .dense_layers = dense_layers,
                                        .routed_scale = scale,
                                        .groups = 1,
                                        .kept_groups = 1});
}

/// For each layer, whether it has no indexer. A config can say so in three ways.
std::vector<bool> read_reusing_layers(const ModelConfig& config) {
  const ConfigFields& text = config.text;
  const char* key = text.has("indexer_types") ? "indexer_types" : "index_topk_pattern";
  std::vector<bool> reuses;
  if (text.is_text(key)) {
    const std::string pattern = text.text(key);
    if (std::ssize(pattern) != config.layers ||
        pattern.find_first_not_of("FS") != std::string::npos) {
      text.reject(key, "an F or an S for each layer");
    }
    for (const char letter : pattern) {
      reuses.push_back(letter == 'S');
    }
  } else if (text.has(key)) {
    for (const int64_t type : read_layer_types(config, key, {"full", "shared"})) {
      reuses.push_back(type == 1);
    }
  } else {
    const int64_t period = std::max<int64_t>(text.count("index_topk_freq", 1), 1);
    const int64_t offset = text.count("index_skip_topk_offset", 2);
    for (int64_t layer = 0; layer < config.layers; ++layer) {
      reuses.push_back(std::max<int64_t>(layer - offset + 1, 0) % period != 0);
    }
  }
  require(!reuses.front(), text.source(), " gives the first layer no indexer, and so no picks");
  return reuses;
}

}  // namespace

Trunk build_glm4_moe(const ModelConfig& config, const LayerContext& context,
                     const std::string& prefix) {
  const DecoderOptions options = read_glm_decoder(config, /*dense_layers=*/1, /*scale=*/1);
  AttentionOptions attention = read_attention(config, options.norm, {.rotary_share = 0.5});
  attention.query_key_norm = config.text.flag("use_qk_norm", false);
  attention.input_bias = config.text.flag("attention_bias", false);
  return build_decoder(
      config, context, prefix, options, [&](int64_t /*layer*/, const std::string& name) {
        return std::make_unique<Attention>(context, name + ".self_attn", attention);
      });
}

Trunk build_glm4_moe_lite(const ModelConfig& config, const LayerContext& context,
                          const std::string& prefix) {
  return build_decoder(config, context, prefix,
                       read_glm_decoder(config, /*dense_layers=*/1, /*scale=*/1.8),
                       mla_builder(context, read_mla(config)));
}

Trunk build_glm_moe_dsa(const ModelConfig& config, const LayerContext& context,
                        const std::string& prefix) {
  const MlaOptions attention = read_sparse_mla(config, /*interleaved_index_rope=*/true);
  const std::vector<bool> reuses = read_reusing_layers(config);
  DecoderOptions options = read_glm_decoder(config, /*dense_layers=*/3, /*scale=*/2.5);
  // Picks do not cross from one pipeline stage to the next.
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    if (!reuses[layer]) {
      options.stage_starts.push_back(layer);
    }
  }
  const auto mixer = [&](int64_t layer, const std::string& name) {
    MlaOptions own = attention;
    if (reuses[layer]) {
      own.indexer.reset();
      own.shared_picks = *std::prev(std::ranges::upper_bound(options.stage_starts, layer));
    } else if (layer + 1 < config.layers && reuses[layer + 1]) {
      own.shared_picks = layer;
    }
    return std::make_unique<Mla>(context, name + ".self_attn", own);
  };
  Trunk trunk = build_decoder(config, context, prefix, options, mixer);
  trunk.has_indexers = true;
  return trunk;
}

}  // namespace inphase
