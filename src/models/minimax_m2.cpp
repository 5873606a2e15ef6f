// MiniMax-M2: GQA whose norms of q and k span all heads, and experts with a selection bias in every
// layer. Its files name the experts as Mixtral's do.

#include <array>

#include "models/family.h"

namespace inphase {
namespace {

/// Parts of a tensor's name: in the published files, and in transformers' modules.
constexpr auto kMixtralSpellings = std::to_array<std::array<std::string_view, 2>>({
    {".block_sparse_moe.", ".mlp."},
    {".w1.", ".gate_proj."},
    {".w3.", ".up_proj."},
    {".w2.", ".down_proj."},
});

std::string swap_spelling(std::string name, size_t from) {
  for (const auto& spellings : kMixtralSpellings) {
    if (const size_t place = name.find(spellings[from]); place != std::string::npos) {
      name.replace(place, spellings[from].size(), spellings[1 - from]);
    }
  }
  return name;
}

MoeOptions read_minimax_experts(const ConfigFields& text) {
  text.expect("scoring_func", "sigmoid");
  text.expect("use_routing_bias", true);
  text.expect("shared_intermediate_size", 0);
  MoeOptions moe = read_moe(text, "num_experts", "intermediate_size");
  moe.router.scoring = RouterOptions::Scoring::kSigmoid;
  moe.router.selection_bias = true;
  moe.router.selection_bias_name = ".e_score_correction_bias";
  return moe;
}

}  // namespace

Trunk build_minimax_m2(const ModelConfig& config, const LayerContext& context,
                       const std::string& prefix) {
  const ConfigFields& text = config.text;
  text.expect("use_qk_norm", true);
  text.expect("qk_norm_type", "per_layer");
  text.expect("sliding_window", nullptr);
  const DecoderOptions options = {
      .norm = {.eps = static_cast<float>(text.number("rms_norm_eps", 1e-6))},
      .moe = read_minimax_experts(text),
      .sparse = std::vector(config.layers, true),
  };
  // MiniMax's own code reads `rotary_dim`, and transformers only `partial_rotary_factor`.
  const int64_t width = text.size("head_dim", 128);
  const double share =
      static_cast<double>(text.size("rotary_dim", width)) / static_cast<double>(width);
  AttentionOptions attention = read_attention(config, options.norm, {width, share});
  attention.projection_norms = true;
  return build_decoder(
      config, context, prefix, options, [&](int64_t /*layer*/, const std::string& name) {
        return std::make_unique<Attention>(context, name + ".self_attn", attention);
      });
}

std::string respell_minimax_m2(const std::string& name) {
  return swap_spelling(name, 0);
}

std::string spell_minimax_m2_expert(const std::string& module) {
  std::string name = swap_spelling(module + ".", 1);
  name.pop_back();
  return name;
}

}  // namespace inphase
