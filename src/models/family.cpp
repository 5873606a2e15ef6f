#include "models/family.h"

#include <array>

#include "core/error.h"
#include "layers/mlp.h"
#include "models/rope.h"

namespace inphase {
namespace {

constexpr std::array<std::pair<std::string_view, TrunkBuilder>, 5> kFamilies = {{
    {"llama", build_llama},
    {"qwen2", build_qwen2},
    {"qwen3", build_qwen3},
    {"qwen3_5", build_qwen3_5},
    {"qwen3_5_text", build_qwen3_5},
}};

}  // namespace

TrunkBuilder find_family(const std::string& model_type, const std::string& source) {
  std::string known;
  for (const auto& [type, builder] : kFamilies) {
    if (type == model_type) {
      return builder;
    }
    known += c10::str(known.empty() ? "" : ", ", type);
  }
  refuse(source, ": the model type '", model_type, "' is not supported; the supported types are ",
         known);
}

AttentionOptions read_attention(const ModelConfig& config, ops::NormOptions norm,
                                AttentionDefaults defaults) {
  const ConfigFields& text = config.text;
  const int64_t query_heads = text.size("num_attention_heads");
  const int64_t key_heads = text.size("num_key_value_heads", query_heads);
  if (query_heads % key_heads != 0) {
    text.reject("num_key_value_heads", c10::str("a divisor of num_attention_heads, ", query_heads));
  }
  const int64_t width =
      text.size("head_dim", defaults.head_width.value_or(config.hidden_width / query_heads));
  Rope rope = read_rope(config, width, defaults.rotary_share);
  return {
      .shape = {.query_heads = query_heads,
                .key_heads = key_heads,
                .width = width,
                .norm = norm,
                .rope_magnitude = rope.magnitude},
      .rope_frequencies = std::move(rope.frequencies),
  };
}

Trunk build_decoder(const ModelConfig& config, const LayerContext& context,
                    const std::string& prefix, DecoderOptions options, const MixerBuilder& mixer) {
  const std::string activation = config.text.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    config.text.reject("hidden_act", "silu, the only supported activation");
  }
  const int64_t mlp_width = config.text.size("intermediate_size");
  Trunk trunk = {.final_norm = options.norm};
  const RankGroup& pp = context.mesh.pp;
  require(pp.size() <= config.layers, "--pp ", pp.size(), " is more than the model's ",
          config.layers, " layers");
  // The last stage also has the head, so earlier ones get any layers that are left over.
  const auto first_layer = [&](int64_t stage) {
    return ceil_div(config.layers * stage, pp.size());
  };
  for (int64_t layer = first_layer(pp.rank()); layer < first_layer(pp.rank() + 1); ++layer) {
    const std::string name = c10::str(prefix, "layers.", layer);
    const auto norm = [&](const char* suffix) {
      return RmsNorm(context, name + suffix, options.norm);
    };
    const RmsNorm mixer_norm = norm(".input_layernorm");
    trunk.blocks.emplace_back(context, mixer_norm, mixer(layer, name));
    const RmsNorm mlp_norm = norm(".post_attention_layernorm");
    trunk.blocks.emplace_back(
        context, mlp_norm,
        std::make_unique<Mlp>(context, name + ".mlp", mlp_width, options.mlp_bias));
  }
  return trunk;
}

}  // namespace inphase
