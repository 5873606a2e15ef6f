#pragma once

#include "models/family.h"
#include "ops/delta_net.h"

// Config readers that Qwen's hybrid families share.
namespace inphase {

/// For each layer, whether it is full attention: any of the `names` but the first.
inline std::vector<bool> read_layer_kinds(const ModelConfig& config,
                                          const std::vector<std::string>& names = {
                                              "linear_attention", "full_attention"}) {
  const ConfigFields& text = config.text;
  std::vector<bool> full;
  if (!text.has("layer_types")) {
    const int64_t interval = text.size("full_attention_interval", 4);
    for (int64_t layer = 1; layer <= config.layers; ++layer) {
      full.push_back(layer % interval == 0);
    }
    return full;
  }
  for (const int64_t type : read_layer_types(config, "layer_types", names)) {
    full.push_back(type > 0);
  }
  return full;
}

inline ops::DeltaNetShape read_delta_net(const ConfigFields& text, float eps) {
  const ops::DeltaNetShape shape = {
      .key_heads = text.size("linear_num_key_heads", 16),
      .value_heads = text.size("linear_num_value_heads", 32),
      .key_width = text.size("linear_key_head_dim", 128),
      .value_width = text.size("linear_value_head_dim", 128),
      .conv_width = text.size("linear_conv_kernel_dim", 4),
      .eps = eps,
  };
  if (shape.value_heads % shape.key_heads != 0) {
    text.reject("linear_num_value_heads",
                c10::str("a multiple of linear_num_key_heads, ", shape.key_heads));
  }
  return shape;
}

inline DecoderOptions with_experts(const ModelConfig& config) {
  config.text.expect("attn_output_gate", true);
  config.text.expect("use_sliding_window", false);
  MoeOptions moe = read_moe(config.text, "num_experts");
  moe.router.normalise = config.text.flag("norm_topk_prob", true);
  moe.shared_width = config.text.size("shared_expert_intermediate_size");
  moe.gated_shared = true;
  return {.moe = moe, .sparse = read_qwen_sparse_layers(config)};
}

}  // namespace inphase
