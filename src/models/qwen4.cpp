// Qwen4, as in Qwen3.8-Flash-Next: Qwen3.5-MoE on gated residual streams, with block-sparse
// attention and n-gram embeddings.

#include <cmath>
#include <set>

#include "core/random.h"
#include "kernels/chunk.h"
#include "layers/delta_net.h"
#include "layers/gated_residual.h"
#include "models/qwen.h"

namespace inphase {
namespace {

int64_t size_within(const ConfigFields& text, const char* key, int64_t fallback, int64_t least,
                    int64_t most) {
  const double value = text.number(key, fallback);
  if (value != std::floor(value) || value < static_cast<double>(least) ||
      value > static_cast<double>(most)) {
    text.reject(key, c10::str("a whole number from ", least, " to ", most));
  }
  return static_cast<int64_t>(value);
}

AttentionOptions read_block_sparse_attention(const ModelConfig& config, ops::NormOptions norm) {
  const ConfigFields& text = config.text;
  AttentionOptions attention = read_attention(config, norm, {.head_width = 256});
  attention.shape.gated = true;
  attention.query_key_norm = true;
  attention.input_bias = attention.output_bias = text.flag("attention_bias", false);

  text.expect("indexer_kv_heads", 1);
  const int64_t ratio = text.size("indexer_compress_ratio");
  const int64_t budget = text.size("indexer_budget");
  if (kernels::kPageTokens % ratio != 0 || budget % ratio != 0) {
    text.reject("indexer_compress_ratio", "a divisor of indexer_budget and of 64");
  }
  const int64_t width = text.size("indexer_head_dim");
  if (const int64_t columns = 2 * std::ssize(attention.rope_frequencies); width < columns) {
    text.reject("indexer_head_dim", c10::str("at least the ", columns, " columns of RoPE"));
  }
  attention.indexer = {text.size("indexer_n_heads"), width, ratio, budget / ratio};
  return attention;
}

int64_t prime_after(int64_t number) {
  const auto is_prime = [](int64_t candidate) {
    for (int64_t divisor = 2; divisor * divisor <= candidate; ++divisor) {
      if (candidate % divisor == 0) {
        return false;
      }
    }
    return true;
  };
  number = std::max<int64_t>(number + 1, 2);
  while (!is_prime(number)) {
    ++number;
  }
  return number;
}

/// The model's table number `index`, with the hash that transformers derives from the config.
NgramTable::Spec read_ngram_table(const ModelConfig& config, std::string name, int64_t index) {
  const ConfigFields& text = config.text;
  const Tokens ends = text.token_ids("eos_token_id");
  if (ends.empty() || ends.front() >= config.vocab_size) {
    text.reject("eos_token_id", "the token at which n-grams restart");
  }
  const int64_t ngram_size = size_within(text, "ngram_size", 3, 2, 8);
  const int64_t heads = (ngram_size - 1) * size_within(text, "heads_per_ngram", 8, 1, 64);
  const int64_t width = text.size("ple_embed_dim", config.hidden_width);
  if (width % heads != 0) {
    text.reject("ple_embed_dim", c10::str("a multiple of the ", heads, " heads of all n-grams"));
  }

  NgramHash hash = {.restart_token = ends.front()};
  const uint64_t seed = text.count("seed", 1234) + 10007 * index;
  const uint64_t odd_multipliers = INT64_MAX / config.vocab_size / 2;
  for (int64_t back = 0; back < ngram_size; ++back) {
    const uint64_t bits = RandomKey(seed + 0x9e3779b97f4a7c15ULL * (back + 1)).bits();
    hash.multipliers.push_back(static_cast<int64_t>(2 * (bits % odd_multipliers) + 1));
  }
  // Each head of each table takes the next prime.
  int64_t prime = size_within(text, "ngram_vocab_size_base", 20'000'000, 1, INT32_MAX) - 1;
  int64_t rows = 0;
  for (int64_t head = -index * heads; head < heads; ++head) {
    prime = prime_after(prime);
    if (head >= 0) {
      hash.sizes.push_back(prime);
      hash.offsets.push_back(std::exchange(rows, rows + prime));
    }
  }
  return {std::move(name), round_up(rows, text.size("make_ngram_vocab_size_divisible_by", 128)),
          width / heads, std::move(hash)};
}

/// In order, and counted from 0.
std::vector<int64_t> read_ngram_layers(const ModelConfig& config) {
  const std::vector<int64_t> listed = config.text.counts("ple_layer_ids");
  std::vector<int64_t> layers;
  for (const int64_t id : std::set(listed.begin(), listed.end())) {
    if (id < 1 || id > config.layers || layers.size() == 16) {
      config.text.reject("ple_layer_ids", "at most 16 numbers from 1 to num_hidden_layers");
    }
    layers.push_back(id - 1);
  }
  return layers;
}

ops::DeltaNetShape read_gated_delta_net(const ConfigFields& text, float eps) {
  const std::string gate = text.text("output_gate_type", "silu");
  if (gate != "silu" && gate != "sigmoid") {
    text.reject("output_gate_type", "silu or sigmoid");
  }
  ops::DeltaNetShape shape = read_delta_net(text, eps);
  shape.sigmoid_gate = gate == "sigmoid";
  return shape;
}

}  // namespace

Trunk build_qwen4(const ModelConfig& config, const LayerContext& context,
                  const std::string& prefix) {
  const ConfigFields& text = config.text;
  require_silu(config);
  require(context.tuning.indexer_loss_coef == 0, "--indexer-loss-coef does not go with ",
          config.model_type, ", whose indexers stay as they are");
  const ops::NormOptions norm = {.eps = static_cast<float>(text.number("rms_norm_eps", 1e-6)),
                                 .weight_offset = 1.0F};
  GatedResidualOptions streams = {norm, text.size("hc_lowrank", 320)};
  streams.norm.groups = static_cast<int32_t>(size_within(text, "hc_count", 4, 2, 64));
  const AttentionOptions attention = read_block_sparse_attention(config, norm);
  const ops::DeltaNetShape delta_net = read_gated_delta_net(text, norm.eps);
  const MoeOptions moe = with_experts(config).moe;
  const std::vector<bool> full =
      read_layer_kinds(config, {"linear_attention", "full_attention", "qwen_sparse_attention"});
  const std::vector<int64_t> ngram_layers = read_ngram_layers(config);
  context.cache.has_sparse_attention = true;

  Trunk trunk = {.residual = {.streams = streams.norm.groups}, .routing = moe.router};
  const Range layers = own_layers(config, context.mesh);
  for (int64_t layer = layers.begin; layer < layers.end(); ++layer) {
    const std::string name = c10::str(prefix, "layers.", layer);
    std::optional<NgramEmbedding> ngrams;
    if (const auto found = std::ranges::find(ngram_layers, layer); found != ngram_layers.end()) {
      trunk.ngram_tables.push_back(std::make_shared<NgramTable>(
          read_ngram_table(config, name + ".ple.ple_embedding", found - ngram_layers.begin())));
      ngrams.emplace(context, name + ".ple", trunk.ngram_tables.back(), streams.norm,
                     size_within(text, "ple_conv_kernel_size", 4, 1, 16));
    }
    const auto add_block = [&](const char* mixer_name, std::unique_ptr<Branch> branch, bool ends) {
      StreamMixer mixer(context, name + mixer_name, streams, /*writes=*/true);
      std::optional<StreamMixer> collapse;
      if (ends) {
        collapse.emplace(context, prefix + "hyper_connection_mixer", streams, /*writes=*/false);
      }
      auto connection = std::make_unique<GatedResidual>(std::exchange(ngrams, std::nullopt),
                                                        std::move(mixer), std::move(collapse));
      trunk.blocks.emplace_back(context, std::move(connection), std::move(branch));
    };
    std::unique_ptr<Branch> mixer;
    if (full[layer]) {
      mixer = std::make_unique<Attention>(context, name + ".self_attn", attention);
    } else {
      mixer = std::make_unique<DeltaNet>(context, name + ".linear_attn", delta_net);
    }
    add_block(".attn_hyper_connection", std::move(mixer), /*ends=*/false);
    add_block(".mlp_hyper_connection", std::make_unique<Moe>(context, name + ".mlp", layer, moe),
              /*ends=*/layer + 1 == config.layers);
  }
  return trunk;
}

}  // namespace inphase
