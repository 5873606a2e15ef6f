// DeepSeek-V4's tensors have DeepSeek's own names, transformers', or a mixture of both.

#include <array>

#include "models/family.h"

namespace inphase {
namespace {

using Respelling = std::pair<std::string_view, std::string_view>;

constexpr auto kOutsideLayers = std::to_array<Respelling>({
    {"embed.weight", "embed_tokens.weight"},
    {"hc_head_fn", "hc_head.hc_fn"},
    {"hc_head_base", "hc_head.hc_base"},
    {"hc_head_scale", "hc_head.hc_scale"},
});

// Applied in this order, to parts of a name.
constexpr auto kInsideLayers = std::to_array<Respelling>({
    {".attn_norm.", ".input_layernorm."},
    {".ffn_norm.", ".post_attention_layernorm."},
    {".hc_attn_", ".attn_hc."},
    {".hc_ffn_", ".ffn_hc."},
    {".attn.", ".self_attn."},
    {".ffn.", ".mlp."},
    {".self_attn.indexer.compressor.", ".self_attn.indexer."},
    {".self_attn.indexer.", ".self_attn.compressor.indexer."},
    {".indexer.weights_proj.", ".indexer.scorer.weights_proj."},
    {".attn_sink", ".sinks"},
    {".ape", ".position_bias"},
    {".q_norm.", ".q_a_norm."},
    {".norm.", ".kv_norm."},
    {".wq_a.", ".q_a_proj."},
    {".wq_b.", ".q_b_proj."},
    {".wkv.", ".kv_proj."},
    {".wgate.", ".gate_proj."},
    {".wo_a.", ".o_a_proj."},
    {".linear_o_group_proj.weight", ".o_a_proj.weight"},  // Megatron's, in either of its forms
    {".linear_o_group_proj", ".o_a_proj.weight"},
    {".wo_b.", ".o_b_proj."},
    {".gate.bias", ".gate.e_score_correction_bias"},
    {".w1.", ".gate_proj."},
    {".w2.", ".down_proj."},
    {".w3.", ".up_proj."},
});

}  // namespace

std::string respell_deepseek_v4(const std::string& name) {
  if (name == "head.weight" || name == "lm_head.weight") {
    return "lm_head.weight";
  }
  const std::string prefix = "model.";
  std::string rest = name.starts_with(prefix) ? name.substr(prefix.size()) : name;
  if (rest.starts_with("layers.")) {
    for (const auto& [theirs, ours] : kInsideLayers) {
      if (const size_t place = rest.find(theirs); place != std::string::npos) {
        rest.replace(place, theirs.size(), ours);
      }
    }
  }
  for (const auto& [theirs, ours] : kOutsideLayers) {
    if (rest == theirs) {
      rest = ours;
    }
  }
  return prefix + rest;
}

std::string spell_deepseek_v4_expert(const std::string& module) {
  const size_t end = module.rfind('.');
  const char* kind = module.ends_with("gate_proj") ? ".w1"
                     : module.ends_with("up_proj") ? ".w3"
                                                   : ".w2";
  return module.substr(0, end) + kind;
}

}  // namespace inphase
