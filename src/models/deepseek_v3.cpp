// DeepSeek-V3 and Kimi K2: MLA, and MoE after a few dense layers. V3.2 adds sparse attention.

#include <cmath>

#include "models/deepseek.h"
#include "models/rope.h"

namespace inphase {

MlaOptions read_mla(const ModelConfig& config) {
  const ConfigFields& text = config.text;
  const int64_t heads = text.size("num_attention_heads");
  const int64_t plain_width = text.size("qk_nope_head_dim");
  const int64_t rope_width = text.size("qk_rope_head_dim");
  text.expect("num_key_value_heads", heads);
  text.expect("rope_interleave", true);
  text.expect("attention_bias", false);
  const ConfigFields scaling = rope_fields(config);
  for (const ConfigFields* fields : {&text, &scaling}) {
    fields->expect("partial_rotary_factor", 1);
  }

  Rope rope = read_rope(config, rope_width, 1);
  const bool is_scaled = scaling.text("rope_type", scaling.text("type", "default")) != "default";
  const double gain = is_scaled && scaling.has("mscale_all_dim")
                          ? yarn_gain(scaling.number("factor"), scaling.number("mscale_all_dim"))
                          : 1;
  return {
      .heads = heads,
      .query_rank = text.size("q_lora_rank", 0),
      .key_rank = text.size("kv_lora_rank"),
      .plain_width = plain_width,
      .rope_width = rope_width,
      .value_width = text.size("v_head_dim"),
      .scale = static_cast<float>(gain * gain / std::sqrt(plain_width + rope_width)),
      .rope_frequencies = std::move(rope.frequencies),
      .rope_magnitude = rope.magnitude,
  };
}

MlaOptions read_sparse_mla(const ModelConfig& config, bool interleaved_index_rope) {
  if (config.text.has("layer_types")) {
    read_layer_types(config, "layer_types", {"deepseek_sparse_attention"});
  }
  config.text.expect("indexer_rope_interleave", interleaved_index_rope);
  MlaOptions attention = read_mla(config);
  attention.query_rank = config.text.size("q_lora_rank");
  const IndexerShape indexer = read_indexer(config.text, attention.rope_width);
  attention.top_k = indexer.top_k;
  attention.indexer = {indexer, interleaved_index_rope};
  return attention;
}

namespace {

MoeOptions read_grouped_moe(const ConfigFields& text, const DeepSeekDefaults& defaults) {
  text.expect("scoring_func", "sigmoid");
  MoeOptions moe = read_deepseek_moe(text, defaults.routed_scale);
  RouterOptions& router = moe.router;
  router.pooled_balance = false;  // in transformers these families have no balance loss
  router.configured_balance_coef = 0;
  router.scoring = RouterOptions::Scoring::kSigmoid;
  router.normalise = text.flag("norm_topk_prob", true);
  router.groups = text.size("n_group", defaults.groups);
  router.kept_groups = text.size("topk_group", defaults.kept_groups);
  const int64_t per_group = router.experts / router.groups;
  if (router.experts % router.groups != 0 || per_group < 2) {
    text.reject("n_group", "a divisor of n_routed_experts that leaves each group two experts");
  }
  if (router.kept_groups > router.groups || router.kept_groups * per_group < router.per_token) {
    text.reject("topk_group", "at most n_group, and enough to hold num_experts_per_tok experts");
  }
  return moe;
}

std::vector<bool> read_sparse_layers(const ModelConfig& config, int64_t default_dense_layers) {
  config.text.expect("moe_layer_freq", 1);
  std::vector<bool> sparse;
  if (config.text.has("mlp_layer_types")) {
    for (const int64_t type : read_layer_types(config, "mlp_layer_types", {"dense", "sparse"})) {
      sparse.push_back(type == 1);
    }
  }
  const int64_t dense_layers = config.text.count("first_k_dense_replace", default_dense_layers);
  while (std::ssize(sparse) < config.layers) {
    sparse.push_back(std::ssize(sparse) >= dense_layers);
  }
  return sparse;
}

}  // namespace

DecoderOptions read_deepseek_decoder(const ModelConfig& config, const DeepSeekDefaults& defaults) {
  return {
      .norm = {.eps = static_cast<float>(config.text.number("rms_norm_eps", defaults.norm_eps))},
      .moe = read_grouped_moe(config.text, defaults),
      .sparse = read_sparse_layers(config, defaults.dense_layers),
  };
}

MixerBuilder mla_builder(const LayerContext& context, MlaOptions attention) {
  return [&context, attention = std::move(attention)](int64_t /*layer*/, const std::string& name) {
    return std::make_unique<Mla>(context, name + ".self_attn", attention);
  };
}

Trunk build_deepseek_v3(const ModelConfig& config, const LayerContext& context,
                        const std::string& prefix) {
  return build_decoder(config, context, prefix, read_deepseek_decoder(config, {}),
                       mla_builder(context, read_mla(config)));
}

Trunk build_deepseek_v32(const ModelConfig& config, const LayerContext& context,
                         const std::string& prefix) {
  const MlaOptions attention = read_sparse_mla(config, /*interleaved_index_rope=*/false);
  Trunk trunk = build_decoder(config, context, prefix, read_deepseek_decoder(config, {}),
                              mla_builder(context, attention));
  trunk.has_indexers = true;
  return trunk;
}

}  // namespace inphase
