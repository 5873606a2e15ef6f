#pragma once

#include "layers/indexer.h"
#include "models/family.h"

// Config readers that the DeepSeek families share.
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
  text.expect("attention_bias", false);
  text.expect("mlp_bias", false);
  MoeOptions moe = read_moe(text, "n_routed_experts");
  moe.router.scale = text.number("routed_scaling_factor", default_scale);
  moe.router.selection_bias = true;
  moe.shared_width = moe.width * text.size("n_shared_experts", 1);
  return moe;
}

}  // namespace inphase
