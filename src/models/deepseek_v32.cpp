// DeepSeek-V3.2: MLA with sparse attention, and MoE after a few dense layers.

#include <cmath>

#include "layers/mla.h"
#include "models/deepseek.h"
#include "models/rope.h"

namespace inphase {
namespace {

MlaOptions read_mla(const ModelConfig& config) {
  const ConfigFields& text = config.text;
  const int64_t heads = text.size("num_attention_heads");
  const int64_t plain_width = text.size("qk_nope_head_dim");
  const int64_t rope_width = text.size("qk_rope_head_dim");
  text.expect("num_key_value_heads", heads);
  text.expect("rope_interleave", true);
  const ConfigFields scaling = rope_fields(config);
  for (const ConfigFields* fields : {&text, &scaling}) {
    fields->expect("partial_rotary_factor", 1);
  }
  if (text.has("layer_types")) {
    read_layer_types(config, "layer_types", {"deepseek_sparse_attention"});
  }

  Rope rope = read_rope(config, rope_width, 1);
  const bool is_scaled = scaling.text("rope_type", scaling.text("type", "default")) != "default";
  const double gain = is_scaled && scaling.has("mscale_all_dim")
                          ? yarn_gain(scaling.number("factor"), scaling.number("mscale_all_dim"))
                          : 1;
  return {
      .heads = heads,
      .query_rank = text.size("q_lora_rank"),
      .key_rank = text.size("kv_lora_rank"),
      .plain_width = plain_width,
      .rope_width = rope_width,
      .value_width = text.size("v_head_dim"),
      .scale = static_cast<float>(gain * gain / std::sqrt(plain_width + rope_width)),
      .rope_frequencies = std::move(rope.frequencies),
      .rope_magnitude = rope.magnitude,
      .indexer = read_indexer(text, rope_width),
  };
}

MoeOptions read_grouped_moe(const ConfigFields& text) {
  text.expect("scoring_func", "sigmoid");
  MoeOptions moe = read_deepseek_moe(text, 2.5);
  RouterOptions& router = moe.router;
  router.scoring = RouterOptions::Scoring::kSigmoid;
  router.normalise = text.flag("norm_topk_prob", true);
  router.groups = text.size("n_group", 8);
  router.kept_groups = text.size("topk_group", 4);
  const int64_t per_group = router.experts / router.groups;
  if (router.experts % router.groups != 0 || per_group < 2) {
    text.reject("n_group", "a divisor of n_routed_experts that leaves each group two experts");
  }
  if (router.kept_groups > router.groups || router.kept_groups * per_group < router.per_token) {
    text.reject("topk_group", "at most n_group, and enough to hold num_experts_per_tok experts");
  }
  return moe;
}

std::vector<bool> read_sparse_layers(const ModelConfig& config) {
  config.text.expect("moe_layer_freq", 1);
  std::vector<bool> sparse;
  if (config.text.has("mlp_layer_types")) {
    for (const int64_t type : read_layer_types(config, "mlp_layer_types", {"dense", "sparse"})) {
      sparse.push_back(type == 1);
    }
  }
  const int64_t dense_layers = config.text.count("first_k_dense_replace", 3);
  while (std::ssize(sparse) < config.layers) {
    sparse.push_back(std::ssize(sparse) >= dense_layers);
  }
  return sparse;
}

}  // namespace

Trunk build_deepseek_v32(const ModelConfig& config, const LayerContext& context,
                         const std::string& prefix) {
  const MlaOptions attention = read_mla(config);
  const DecoderOptions options = {
      .norm = {.eps = static_cast<float>(config.text.number("rms_norm_eps", 1e-6))},
      .moe = read_grouped_moe(config.text),
      .sparse = read_sparse_layers(config),
  };
  Trunk trunk = build_decoder(
      config, context, prefix, options, [&](int64_t /*layer*/, const std::string& name) {
        return std::make_unique<Mla>(context, name + ".self_attn", attention);
      });
  trunk.has_indexers = true;
  return trunk;
}

}  // namespace inphase
