// Qwen3.5 and Qwen3-Next: Gated DeltaNet layers, with gated attention in every few.

#include "layers/delta_net.h"
#include "models/qwen.h"

namespace inphase {
namespace {

Trunk build(const ModelConfig& config, const LayerContext& context, const std::string& prefix,
            DecoderOptions options, DeltaNet::Stored stored) {
  // Every norm but the one inside Gated DeltaNet scales by 1 + weight.
  const ops::NormOptions norm = {
      .eps = static_cast<float>(config.text.number("rms_norm_eps", 1e-6)), .weight_offset = 1.0F};
  const ops::DeltaNetShape delta_net = read_delta_net(config.text, norm.eps);
  const std::vector<bool> full = read_layer_kinds(config);

  // This family's M-RoPE is the plain one, but for the positions that a batch with images has.
  AttentionOptions attention =
      read_attention(config, norm, {.head_width = 256, .rotary_share = 0.25});
  attention.shape.gated = true;
  attention.query_key_norm = true;
  attention.input_bias = attention.output_bias = config.text.flag("attention_bias", false);

  const auto mixer = [&](int64_t layer, const std::string& name) -> std::unique_ptr<Branch> {
    if (full[layer]) {
      return std::make_unique<Attention>(context, name + ".self_attn", attention);
    }
    return std::make_unique<DeltaNet>(context, name + ".linear_attn", delta_net, stored);
  };
  options.norm = norm;
  Trunk trunk = build_decoder(config, context, prefix, options, mixer);
  trunk.build_mtp_head = [&config, options, attention](const LayerContext& own) {
    if (config.text.count("mtp_num_hidden_layers", 1) > 1) {
      config.text.reject("mtp_num_hidden_layers", "at most 1 for the MTP head to run");
    }
    config.text.expect("mtp_use_dedicated_embeddings", false);
    const auto attend = [&](int64_t /*layer*/, const std::string& name) {
      return std::make_unique<Attention>(own, name + ".self_attn", attention);
    };
    return MtpHead(own, options.norm, [&](const std::string& name) {
      return build_layer(config, own, name, config.layers - 1, options, attend);
    });
  };
  return trunk;
}

}  // namespace

Trunk build_qwen3_5(const ModelConfig& config, const LayerContext& context,
                    const std::string& prefix) {
  return build(config, context, prefix, {}, DeltaNet::Stored::kByKind);
}

Trunk build_qwen3_5_moe(const ModelConfig& config, const LayerContext& context,
                        const std::string& prefix) {
  config.text.expect("norm_topk_prob", true);
  config.text.expect("mlp_only_layers", Json::array());
  config.text.expect("decoder_sparse_step", 1);
  return build(config, context, prefix, with_experts(config), DeltaNet::Stored::kByKind);
}

Trunk build_qwen3_next(const ModelConfig& config, const LayerContext& context,
                       const std::string& prefix) {
  return build(config, context, prefix, with_experts(config), DeltaNet::Stored::kByKeyHead);
}

}  // namespace inphase
