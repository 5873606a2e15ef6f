// Gemma 3: mostly sliding windows, which have a RoPE of their own; a norm on either side of each
// branch; GeGLU; and a scaled embedding.

#include <cmath>

#include "layers/sandwich_norm.h"
#include "models/family.h"
#include "models/rope.h"

namespace inphase {
namespace {

Rope read_gemma_rope(const ModelConfig& config, int64_t width, bool slides) {
  const ConfigFields& text = config.text;
  const ConfigFields own =
      text.object("rope_parameters").object(slides ? "sliding_attention" : "full_attention");
  const double theta =
      slides ? text.number("rope_local_base_freq", 1e4) : text.number("rope_theta", 1e6);
  return make_rope(config, !slides && text.has("rope_scaling") ? text.object("rope_scaling") : own,
                   own.number("rope_theta", theta), width);
}

AttentionOptions read_gemma_attention(const ModelConfig& config, ops::NormOptions norm,
                                      int64_t window) {
  const ConfigFields& text = config.text;
  AttentionOptions attention = read_attention(config, norm, {.head_width = 256});
  attention.query_key_norm = true;
  attention.input_bias = attention.output_bias = text.flag("attention_bias", false);
  attention.shape.window = window;

  // Scores are divided by the root of this scalar, in place of the width's. RoPE scales all columns
  // of both q and k, so it makes up the difference.
  const int64_t width = attention.shape.width;
  const double ratio = static_cast<double>(width) / text.number("query_pre_attn_scalar", 256);
  Rope rope = read_gemma_rope(config, width, window > 0);
  attention.shape.rope_magnitude = static_cast<float>(rope.magnitude * std::pow(ratio, 0.25));
  attention.rope_frequencies = std::move(rope.frequencies);
  return attention;
}

}  // namespace

Trunk build_gemma3(const ModelConfig& config, const LayerContext& context,
                   const std::string& prefix) {
  const ConfigFields& text = config.text;
  text.expect("hidden_activation", "gelu_pytorch_tanh");
  text.expect("use_bidirectional_attention", false);
  text.expect("partial_rotary_factor", 1);
  text.expect("attn_logit_softcapping", nullptr);
  text.expect("final_logit_softcapping", nullptr);
  const ops::NormOptions norm = {.eps = static_cast<float>(text.number("rms_norm_eps", 1e-6)),
                                 .weight_offset = 1.0F};
  const std::vector<int64_t> windows = read_windows(config, text.size("sliding_window_pattern", 6));

  Trunk trunk = {.final_norm = norm, .embedding_scale = std::sqrt(config.hidden_width)};
  const Range layers = own_layers(config, context.mesh);
  for (int64_t layer = layers.begin; layer < layers.end(); ++layer) {
    const std::string name = c10::str(prefix, "layers.", layer);
    const auto add_block = [&](const char* before, const char* after,
                               std::unique_ptr<Branch> branch) {
      auto norms = std::make_unique<SandwichNorm>(context, name + before, name + after, norm);
      trunk.blocks.emplace_back(context, std::move(norms), std::move(branch));
    };
    add_block(".input_layernorm", ".post_attention_layernorm",
              std::make_unique<Attention>(context, name + ".self_attn",
                                          read_gemma_attention(config, norm, windows[layer])));
    add_block(".pre_feedforward_layernorm", ".post_feedforward_layernorm",
              std::make_unique<Mlp>(context, name + ".mlp", text.size("intermediate_size"),
                                    /*bias=*/false, kernels::kGeGlu));
  }
  return trunk;
}

}  // namespace inphase
