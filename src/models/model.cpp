#include "models/model.h"

#include <algorithm>

#include "core/error.h"
#include "kernels/chunk.h"
#include "ops/rows.h"

namespace inphase {
namespace {

Parameter& add_token_table(Parameters& parameters, std::string name, const ModelConfig& config) {
  return parameters.add(std::move(name), {config.vocab_size, config.hidden_width}, Init::kNormal);
}

}  // namespace

Model::Model(ModelConfig config, const std::string& prefix, at::TensorOptions options,
             ops::Numerics numerics, LoraOptions lora)
    : config_(std::move(config)),
      numerics_(numerics),
      lora_(std::move(lora)),
      parameters_(options, /*frozen_base=*/lora_.rank > 0),
      embedding_(&add_token_table(parameters_, prefix + kEmbeddingName, config_)),
      trunk_(find_family(config_.model_type, config_.text.source())(
          config_, {parameters_, cache_layout_, config_.hidden_width, numerics, lora_}, prefix)),
      final_norm_(parameters_, prefix + "norm", config_.hidden_width, trunk_.final_norm),
      head_(config_.tied_head ? *embedding_ : add_token_table(parameters_, kHeadName, config_),
            numerics) {
  require(numerics == ops::Numerics::kFast || device().is_cpu() ||
              (has_decode_kernels() && ops::norm_has_kernels(config_.hidden_width)),
          "exact mode on a GPU needs bfloat16 and a model that runs wholly on our kernels: "
          "attention heads of width 64, 128 or 256, Gated DeltaNet heads of width 128, and a "
          "hidden width of at most 8192");
  check_lora_targets();
}

void Model::check_lora_targets() {
  const std::vector<SectionRef> sections = sections_of(parameters_);
  for (const std::string& target : lora_.targets) {
    const auto is_adapted = [&](const SectionRef& ref) {
      return names_module(c10::str(target, kLoraDown), ref.section().name);
    };
    require(std::ranges::any_of(sections, is_adapted), "LoRA cannot target '", target,
            "': no linear layer of this model has that name. Targets are such as q_proj, ",
            "down_proj or in_proj_qkv; the embedding and the head take no adapter");
  }
}

Tensor Model::embed(const Tensor& tokens) const {
  return embedding_->value().index_select(0, tokens);
}

void Model::accumulate_embedding_grad(const Tensor& tokens, const Tensor& d_hidden) const {
  if (!embedding_->is_frozen()) {
    ops::add_rows(embedding_->grad(), ops::RowMap(tokens), d_hidden);
  }
}

Tensor Model::forward(const ops::Batch& batch, const Cache* cache) const {
  const at::NoGradGuard no_grad;
  Tensor hidden = embed(batch.tokens);
  for (const Block& block : trunk_.blocks) {
    hidden = block.forward(hidden, batch, cache);
  }
  return final_norm_.forward(hidden).normed;
}

ops::Batch Model::make_batch(const std::vector<ops::Span>& spans) const {
  return ops::make_batch(spans, cache_layout_.conv_width, device(), numerics_);
}

int64_t Model::span_alignment() const {
  return numerics_ == ops::Numerics::kExact && device().is_cuda() ? kernels::kChunkRows : 1;
}

bool Model::has_decode_kernels() const {
  return device().is_cuda() && parameters_.options().dtype() == at::kBFloat16 &&
         std::ranges::all_of(trunk_.blocks, &Block::has_decode_kernels);
}

void Model::check_tokens(const Tokens& tokens, const char* owner, size_t index) const {
  for (const int32_t token : tokens) {
    require(token >= 0 && token < config_.vocab_size, owner, " ", index, " holds the token id ",
            token, ", outside the model's vocabulary of ", config_.vocab_size);
  }
}

}  // namespace inphase
