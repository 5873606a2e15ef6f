#include "models/family.h"

#include <array>
#include <numeric>

#include "core/error.h"
#include "models/rope.h"

namespace inphase {
namespace {

std::string respell_nested_head(const std::string& name) {
  return name == "language_model.lm_head.weight" ? "lm_head.weight" : name;
}

constexpr Family kGemma3 = {.build = build_gemma3, .respell = respell_nested_head, .defaults = R"({
    "vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "pad_token_id": 0,
    "max_position_embeddings": 131072, "sliding_window": 4096, "tie_word_embeddings": true})"};

constexpr auto kFamilies = std::to_array<std::pair<std::string_view, Family>>({
    {"llama", {build_llama}},
    {"mistral",
     {.build = build_mistral, .defaults = R"({"sliding_window": 4096, "num_key_value_heads": 8})"}},
    {"qwen2", {build_qwen2}},
    {"qwen3", {build_qwen3}},
    {"qwen3_moe", {build_qwen3_moe}},
    {"qwen3_next", {build_qwen3_next}},
    {"qwen3_5", {build_qwen3_5}},
    {"qwen3_5_text", {build_qwen3_5}},
    {"qwen3_5_moe", {build_qwen3_5_moe}},
    {"qwen3_5_moe_text", {build_qwen3_5_moe}},
    {"qwen4_exp", {build_qwen4}},
    {"qwen4_exp_text", {build_qwen4}},
    {"deepseek_v3", {build_deepseek_v3}},
    {"deepseek_v32", {build_deepseek_v32}},
    {"deepseek_v4", {build_deepseek_v4, respell_deepseek_v4, spell_deepseek_v4_expert}},
    {"kimi_k2", {build_deepseek_v3}},
    {"kimi_k25", {build_deepseek_v3, respell_nested_head}},
    {"glm4_moe", {build_glm4_moe}},
    {"glm4_moe_lite", {build_glm4_moe_lite}},
    {"glm_moe_dsa", {build_glm_moe_dsa}},
    {"gemma3", kGemma3},
    {"gemma3_text", kGemma3},
    {"gpt_oss",
     {.build = build_gpt_oss, .defaults = R"({"sliding_window": 128, "rope_theta": 150000})"}},
    {"minimax_m2",
     {build_minimax_m2, respell_minimax_m2, spell_minimax_m2_expert, R"({"rope_theta": 5000000})"}},
});

// Routes are kept in 16 bits.
constexpr int64_t kMaxExperts = 16384;

}  // namespace

Family find_family(const std::string& model_type, const std::string& source) {
  std::string known;
  for (const auto& [type, family] : kFamilies) {
    if (type == model_type) {
      return family;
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

MoeOptions read_moe(const ConfigFields& text, const std::string& count_key,
                    const std::string& width_key) {
  const std::string key =
      !text.has(count_key) && text.has("num_local_experts") ? "num_local_experts" : count_key;
  RouterOptions router = {.experts = text.size(key), .per_token = text.size("num_experts_per_tok")};
  if (router.experts > kMaxExperts) {
    text.reject(key, c10::str("at most ", kMaxExperts));
  }
  if (router.per_token > router.experts) {
    text.reject("num_experts_per_tok", c10::str("at most ", key, ", ", router.experts));
  }
  text.expect("router_jitter_noise", 0);
  router.pooled_balance = text.flag("output_router_logits", false);
  const char* coef = "router_aux_loss_coef";
  if (router.pooled_balance && (!text.has(coef) || text.differs(coef, 0))) {
    router.configured_balance_coef = text.number(coef, 0.001);
  }
  return {.router = router, .width = text.size(width_key)};
}

std::vector<bool> read_qwen_sparse_layers(const ModelConfig& config) {
  const std::vector<int64_t> dense = config.text.counts("mlp_only_layers");
  const int64_t step = config.text.size("decoder_sparse_step", 1);
  std::vector<bool> sparse(config.layers);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    sparse[layer] = (layer + 1) % step == 0 && std::ranges::count(dense, layer) == 0;
  }
  return sparse;
}

std::vector<int64_t> read_layer_types(const ModelConfig& config, const std::string& key,
                                      const std::vector<std::string>& known) {
  const ConfigFields& text = config.text;
  std::vector<int64_t> places;
  for (const std::string& type : text.texts(key)) {
    places.push_back(std::ranges::find(known, type) - known.begin());
    require(places.back() < std::ssize(known), text.source(), ": '", key, "' holds '", type,
            "'; use ", c10::Join(" or ", known));
  }
  require(std::ssize(places) == config.layers, text.source(), ": '", key, "' has ", places.size(),
          " entries, but num_hidden_layers is ", config.layers);
  return places;
}

std::vector<int64_t> read_windows(const ModelConfig& config, int64_t period) {
  const ConfigFields& text = config.text;
  const std::vector<int64_t> types =
      text.has("layer_types")
          ? read_layer_types(config, "layer_types", {"full_attention", "sliding_attention"})
          : std::vector<int64_t>();
  std::vector<int64_t> windows;
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const bool slides = types.empty() ? (layer + 1) % period != 0 : types[layer] == 1;
    windows.push_back(slides ? text.size("sliding_window") : 0);
  }
  return windows;
}

Range own_layers(const ModelConfig& config, const Mesh& mesh, std::vector<int64_t> starts) {
  const RankGroup& pp = mesh.pp;
  require(pp.size() <= config.layers, "--pp ", pp.size(), " is more than the model's ",
          config.layers, " layers");
  if (starts.empty()) {
    starts.resize(config.layers);
    std::iota(starts.begin(), starts.end(), 0);
  }
  const int64_t count = std::ssize(starts);
  require(pp.size() <= count, "--pp ", pp.size(), " is more than the model's ", count,
          " layers with an indexer, at one of which each stage must begin");
  starts.push_back(config.layers);
  // The last stage also has the head, so earlier ones get any layers that are left over.
  const auto first_layer = [&](int64_t stage) {
    return starts[ceil_div(count * stage, pp.size())];
  };
  return {first_layer(pp.rank()), first_layer(pp.rank() + 1) - first_layer(pp.rank())};
}

void require_silu(const ModelConfig& config) {
  const std::string activation = config.text.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    config.text.reject("hidden_act", "silu, the only supported activation");
  }
}

std::vector<Block> build_layer(const ModelConfig& config, const LayerContext& context,
                               const std::string& name, int64_t layer,
                               const DecoderOptions& options, const MixerBuilder& mixer) {
  const auto feed_forward = [&]() -> std::unique_ptr<Branch> {
    if (!options.sparse.empty() && options.sparse[layer]) {
      return std::make_unique<Moe>(context, name + ".mlp", layer, options.moe);
    }
    return std::make_unique<Mlp>(context, name + ".mlp", config.text.size("intermediate_size"),
                                 options.mlp_bias);
  };
  std::vector<Block> blocks;
  const RmsNorm mixer_norm(context, name + ".input_layernorm", options.norm);
  blocks.emplace_back(context, mixer_norm, mixer(layer, name));
  const RmsNorm mlp_norm(context, name + ".post_attention_layernorm", options.norm);
  blocks.emplace_back(context, mlp_norm, feed_forward());
  return blocks;
}

Trunk build_decoder(const ModelConfig& config, const LayerContext& context,
                    const std::string& prefix, const DecoderOptions& options,
                    const MixerBuilder& mixer) {
  require_silu(config);
  Trunk trunk = {.final_norm = options.norm};
  if (std::ranges::count(options.sparse, true) > 0) {
    trunk.routing = options.moe.router;
  }
  const Range layers = own_layers(config, context.mesh, options.stage_starts);
  for (int64_t layer = layers.begin; layer < layers.end(); ++layer) {
    const std::string name = c10::str(prefix, "layers.", layer);
    std::ranges::move(build_layer(config, context, name, layer, options, mixer),
                      std::back_inserter(trunk.blocks));
  }
  return trunk;
}

}  // namespace inphase
