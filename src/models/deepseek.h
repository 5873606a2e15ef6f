#pragma once

#include "layers/mla.h"
#include "models/family.h"

// Config readers that DeepSeek's families, and those built on them, share.
namespace inphase {

/// `rope_width` is how many of a head's columns RoPE rotates.
inline IndexerShape read_indexer(const ConfigFields& text, int64_t rope_width) {
  const IndexerShape shape = {text.size("index_n_heads"), text.size("index_head_dim"),
                              text.size("index_topk")};
  if (shape.width < rope_width) {
    text.reject("index_head_dim", c10::str("at least the ", rope_width, " columns of RoPE"));
  }
  return shape;
}

inline MoeOptions read_deepseek_moe(const ConfigFields& text, double default_scale) {
  text.expect("topk_method", "noaux_tc");
  text.expect("mlp_bias", false);
  MoeOptions moe = read_moe(text, "n_routed_experts");
  moe.router.scale = text.number("routed_scaling_factor", default_scale);
  moe.router.selection_bias = true;
  moe.shared_width = moe.width * text.size("n_shared_experts", 1);
  return moe;
}

/// What transformers assumes where a config is silent. These are DeepSeek-V3's.
struct DeepSeekDefaults {
  double norm_eps = 1e-6;
  int64_t dense_layers = 3;
  double routed_scale = 2.5;
  int64_t groups = 8;
  int64_t kept_groups = 4;
};

/// The norms, and DeepSeek-V3's experts after a few dense layers.
DecoderOptions read_deepseek_decoder(const ModelConfig& config, const DeepSeekDefaults& defaults);

MlaOptions read_mla(const ModelConfig& config);
MlaOptions read_sparse_mla(const ModelConfig& config, bool interleaved_index_rope);

/// Gives every layer the same MLA.
MixerBuilder mla_builder(const LayerContext& context, MlaOptions attention);

}  // namespace inphase
