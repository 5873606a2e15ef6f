// gpt-oss: attention with sinks, and a sliding window in every other layer; experts with a clamped
// gate; and biases everywhere.

#include "models/family.h"

namespace inphase {
namespace {

MoeOptions read_gpt_oss_experts(const ConfigFields& text) {
  text.expect("swiglu_limit", 7);
  MoeOptions moe = read_moe(text, "num_experts", "intermediate_size");
  moe.router.name = ".router";
  moe.router.logit_bias = true;
  moe.glu = {.limit = 7, .slope = 1.702F, .up_offset = 1, .interleaved = true};
  moe.expert_biases = true;
  moe.stored_transposed = true;
  return moe;
}

}  // namespace

Trunk build_gpt_oss(const ModelConfig& config, const LayerContext& context,
                    const std::string& prefix) {
  const ConfigFields& text = config.text;
  require(context.tuning.quantisation.format != ops::Quantisation::Format::kInt4,
          "INT4 does not go with gpt_oss, for whose experts an export has no such format");
  if (!text.has("rope_scaling") && !text.has("rope_parameters")) {
    text.reject("rope_parameters", "an object, unless there is 'rope_scaling'");
  }
  const DecoderOptions options = {
      .norm = {.eps = static_cast<float>(text.number("rms_norm_eps", 1e-5))},
      .moe = read_gpt_oss_experts(text),
      .sparse = std::vector(config.layers, true),
  };
  AttentionOptions attention = read_attention(config, options.norm, {.head_width = 64});
  attention.sinks = true;
  attention.input_bias = attention.output_bias = text.flag("attention_bias", true);
  const std::vector<int64_t> windows = read_windows(config, /*period=*/2);
  return build_decoder(
      config, context, prefix, options, [&](int64_t layer, const std::string& name) {
        attention.shape.window = windows[layer];
        return std::make_unique<Attention>(context, name + ".self_attn", attention);
      });
}

}  // namespace inphase
