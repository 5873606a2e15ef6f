// DeepSeek-V4: sliding-window and compressed attention, MoE in every layer, and hyper-connections.
// The config may be in DeepSeek's format or in transformers'.

#include <array>

#include "layers/compressed_attention.h"
#include "models/deepseek.h"
#include "models/rope.h"

namespace inphase {
namespace {

enum AttentionKind : int64_t { kWindow, kSparse, kHeavy };
constexpr std::array<int64_t, 3> kPublishedRatios = {0, 4, 128};

std::vector<int64_t> read_attention_kinds(const ModelConfig& config) {
  const ConfigFields& text = config.text;
  if (text.has("layer_types")) {
    return read_layer_types(
        config, "layer_types",
        {"sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"});
  }
  std::vector<int64_t> kinds;
  for (const int64_t ratio : text.counts("compress_ratios")) {
    kinds.push_back(std::ranges::find(kPublishedRatios, ratio) - kPublishedRatios.begin());
  }
  if (std::ssize(kinds) < config.layers || std::ranges::max(kinds) > kHeavy) {
    text.reject("compress_ratios", "a list with 0, 4 or 128 for each layer");
  }
  kinds.resize(config.layers);
  return kinds;
}

std::vector<bool> read_hashed_layers(const ModelConfig& config) {
  std::vector<bool> hashed;
  if (config.text.has("mlp_layer_types")) {
    for (const int64_t type : read_layer_types(config, "mlp_layer_types", {"moe", "hash_moe"})) {
      hashed.push_back(type == 1);
    }
  }
  const int64_t first_layers = config.text.count("num_hash_layers", 3);
  while (std::ssize(hashed) < config.layers) {
    hashed.push_back(std::ssize(hashed) < first_layers);
  }
  return hashed;
}

/// Layers that compress have a RoPE of their own, and only that one is scaled.
Rope read_layer_rope(const ModelConfig& config, int64_t width, bool compresses) {
  const ConfigFields& text = config.text;
  const auto head = static_cast<double>(width);
  const double share =
      text.number("partial_rotary_factor", text.number("qk_rope_head_dim", head / 8) / head);
  const auto columns = static_cast<int64_t>(head * std::min(share, 2.0));
  if (columns < 2 || columns > width || columns % 2 != 0) {
    text.reject(text.has("partial_rotary_factor") ? "partial_rotary_factor" : "qk_rope_head_dim",
                "such that RoPE rotates an even number of a head's columns");
  }
  const ConfigFields fields = rope_fields(config);
  if (fields.has("main") && fields.has("compress")) {
    const ConfigFields own = fields.object(compresses ? "compress" : "main");
    return make_rope(config, own, own.number("rope_theta"), columns);
  }
  if (!compresses) {
    return make_rope(config, {Json::object(), text.source()}, text.number("rope_theta", 1e4),
                     columns);
  }
  Rope rope = make_rope(config, fields, text.number("compress_rope_theta", 160000), columns);
  rope.magnitude = static_cast<float>(fields.number("attention_factor", 1));
  return rope;
}

CompressedAttentionOptions read_compressed_attention(const ModelConfig& config,
                                                     ops::NormOptions norm, int64_t kind) {
  const ConfigFields& text = config.text;
  text.expect("num_key_value_heads", 1);
  text.expect("attention_bias", false);
  const int64_t width = text.size("head_dim");
  Rope rope = read_layer_rope(config, width, kind != kWindow);
  const auto rope_width = 2 * std::ssize(rope.frequencies);
  CompressedAttentionOptions options = {
      .heads = text.size("num_attention_heads"),
      .width = width,
      .query_rank = text.size("q_lora_rank"),
      .window = text.size("sliding_window", 128),
      .output_groups = text.size("o_groups"),
      .output_rank = text.size("o_lora_rank"),
      .norm = norm,
      .rope_frequencies = std::move(rope.frequencies),
      .rope_magnitude = rope.magnitude,
  };
  if (options.heads % options.output_groups != 0) {
    text.reject("o_groups", c10::str("a divisor of num_attention_heads, ", options.heads));
  }
  const ConfigFields rates = text.object("compress_rates");
  if (kind == kSparse) {
    options.ratio = text.size("compress_rate_csa", rates.size("compressed_sparse_attention", 4));
    options.indexer = read_indexer(text, rope_width);
  } else if (kind == kHeavy) {
    options.ratio = text.size("compress_rate_hca", rates.size("heavily_compressed_attention", 128));
  }
  return options;
}

MoeOptions read_clamped_moe(const ConfigFields& text) {
  text.expect("scoring_func", "sqrtsoftplus");
  text.expect("norm_topk_prob", true);
  text.expect("n_shared_experts", 1);
  MoeOptions moe = read_deepseek_moe(text, 1.5);
  moe.router.scoring = RouterOptions::Scoring::kSqrtSoftplus;
  moe.glu.limit = static_cast<float>(text.number("swiglu_limit", 10));
  return moe;
}

StreamOptions read_streams(const ConfigFields& text, ops::NormOptions norm) {
  const StreamOptions options = {.streams = text.size("hc_mult", 4),
                                 .sinkhorn_rounds = text.size("hc_sinkhorn_iters", 20),
                                 .eps = static_cast<float>(text.number("hc_eps", 1e-6)),
                                 .norm_eps = norm.eps};
  if (options.sinkhorn_rounds > 1000) {
    text.reject("hc_sinkhorn_iters", "at most 1000");
  }
  if (options.streams < 2 || options.streams > 64) {
    text.reject("hc_mult", "from 2 to 64");
  }
  return options;
}

}  // namespace

Trunk build_deepseek_v4(const ModelConfig& config, const LayerContext& context,
                        const std::string& prefix) {
  require_silu(config);
  const ops::NormOptions norm = {.eps =
                                     static_cast<float>(config.text.number("rms_norm_eps", 1e-6))};
  const std::vector<int64_t> kinds = read_attention_kinds(config);
  const std::vector<bool> hashed = read_hashed_layers(config);
  MoeOptions moe = read_clamped_moe(config.text);
  Trunk trunk = {.final_norm = norm,
                 .residual = read_streams(config.text, norm),
                 .routing = moe.router,
                 .has_indexers = std::ranges::count(kinds, kSparse) > 0};

  const Range layers = own_layers(config, context.mesh);
  for (int64_t layer = layers.begin; layer < layers.end(); ++layer) {
    const std::string name = c10::str(prefix, "layers.", layer);
    const auto add_block = [&](const char* norm_name, const char* connection_name,
                               std::unique_ptr<Branch> branch) {
      const RmsNorm before(context, name + norm_name, norm);
      auto connection = std::make_unique<HyperConnection>(context, name + connection_name,
                                                          trunk.residual, before);
      trunk.blocks.emplace_back(context, std::move(connection), std::move(branch));
    };
    add_block(
        ".input_layernorm", ".attn_hc",
        std::make_unique<CompressedAttention>(
            context, name + ".self_attn", read_compressed_attention(config, norm, kinds[layer])));
    moe.router.hashed_vocabulary = hashed[layer] ? config.vocab_size : 0;
    add_block(".post_attention_layernorm", ".ffn_hc",
              std::make_unique<Moe>(context, name + ".mlp", layer, moe));
  }
  return trunk;
}

}  // namespace inphase
