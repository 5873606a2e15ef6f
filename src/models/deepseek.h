#pragma once

#include "layers/indexer.h"
#include "models/family.h"

// What DeepSeek's families read alike.
namespace inphase {

/// `turned_width` is how many of a head's columns RoPE turns.
inline IndexerShape read_indexer(const ConfigFields& text, int64_t turned_width) {
  const IndexerShape shape = {text.size("index_n_heads"), text.size("index_head_dim"),
                              text.size("index_topk")};
  if (shape.width < turned_width) {
    text.reject("index_head_dim", c10::str("at least the ", turned_width, " columns of RoPE"));
  }
  return shape;
}

inline MixtureOptions read_deepseek_mixture(const ConfigFields& text, double default_scale) {
  text.expect("topk_method", "noaux_tc");
  text.expect("attention_bias", false);
  text.expect("mlp_bias", false);
  MixtureOptions mixture = read_mixture(text, "n_routed_experts");
  mixture.router.scale = text.number("routed_scaling_factor", default_scale);
  mixture.router.selection_bias = true;
  mixture.shared_width = mixture.width * text.size("n_shared_experts", 1);
  return mixture;
}

}  // namespace inphase
