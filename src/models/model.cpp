#include "models/model.h"

#include <algorithm>

#include "core/error.h"
#include "kernels/chunk.h"
#include "layers/adapter_layout.h"
#include "models/vision.h"

namespace inphase {

Model::Model(ModelConfig config, const std::string& prefix, at::TensorOptions options,
             ops::Numerics numerics, LoraOptions lora, Mesh mesh, Tuning tuning, Output output)
    : config_(std::move(config)),
      numerics_(numerics),
      lora_(std::move(lora)),
      mesh_(std::move(mesh)),
      tuning_(tuning),
      parameters_(options, /*frozen_base=*/lora_.rank > 0 || lora_.by_row, mesh_) {
  lora_.sites = lora_.by_row ? std::make_shared<AdapterSites>() : nullptr;
  const LayerContext context = {parameters_, cache_layout_, config_.hidden_width, numerics, lora_,
                                mesh_,       tuning_};
  const RankGroup& pp = mesh_.pp;
  config_.tied_head = config_.tied_head && output == Output::kTokens && !config_.has_score_head;
  if (pp.is_first() || (pp.is_last() && config_.tied_head)) {
    embedding_ = std::make_unique<Embedding>(context, prefix + kEmbeddingName, config_.vocab_size,
                                             config_.tied_head && pp.size() > 1, config_.pad_id);
    parameters_.close_unit();
  }
  Trunk trunk =
      find_family(config_.model_type, config_.text.source()).build(config_, context, prefix);
  check_tuning(trunk);
  blocks_ = std::move(trunk.blocks);
  routing_ = trunk.routing;
  has_indexers_ = trunk.has_indexers;
  ngram_tables_ = trunk.ngram_tables;
  streams_ = trunk.residual.streams;
  // As in transformers, the scale is rounded to the model's dtype.
  embedding_scale_ =
      at::scalar_tensor(trunk.embedding_scale, options.device(at::kCPU)).item<double>();
  if (pp.is_last() && trunk.final_norm) {
    if (streams_ > 1) {
      collapse_.emplace(context, prefix + "hc_head", trunk.residual);
    }
    final_norm_ = std::make_unique<RmsNorm>(context, prefix + "norm", *trunk.final_norm);
  }
  if (pp.is_last()) {
    if (output == Output::kValues) {
      value_head_ = std::make_unique<ValueHead>(ValueHead::of_critic(context));
    } else if (config_.has_score_head) {
      value_head_ = std::make_unique<ValueHead>(ValueHead::of_reward_model(context));
    } else if (config_.tied_head) {
      head_ = std::make_unique<Head>(context, *embedding_);
    } else {
      head_ =
          std::make_unique<Head>(context, Embedding(context, kHeadName, config_.vocab_size, false));
    }
  }
  if (has_vision()) {
    add_vision_tower();
  }
  if (tuning_.has_mtp_head) {
    add_mtp_head(trunk);
  }
  check_numerics();
  // There, some linear layers see other rows than the batch's.
  require(
      !lora_.by_row || (!cache_layout_.has_sparse_attention && mesh_.world.size() == 1),
      "several adapters at once do not go with latent or sparse attention, or with several ranks");
  if (pp.size() == 1) {
    check_lora_targets();
  }
}

const Head& Model::head() const {
  require(head_ != nullptr, "this model gives scores, and has no head to predict tokens with");
  return *head_;
}

void Model::add_vision_tower() {
  const VisionOptions options = read_vision(config_);
  const bool learns = tuning_.vision == Vision::kTrained;
  require(!learns || lora_.rank == 0,
          "--vision train does not go with LoRA, whose adapter has no place for the vision tower");
  image_token_side_ = options.patch.token_side();
  if (mesh_.pp.is_first()) {
    image_input_ = std::make_unique<ImageInput>(
        *embedding_, VisionTower(parameters_, options, numerics_, learns));
  }
}

Unit Model::add_frozen_vision_tower() {
  const int64_t before = std::ssize(parameters_.all());
  add_vision_tower();
  tuning_.vision = Vision::kFrozen;
  const Unit all = parameters_.all();
  return {all.begin() + before, all.end()};
}

void Model::add_mtp_head(const Trunk& trunk) {
  require(!config_.has_score_head, "a reward model has no MTP head");
  require(trunk.build_mtp_head != nullptr, "a model of the type ", config_.model_type,
          " has no MTP head that inphase runs; those of Qwen3.5 and Qwen3-Next do");
  require(mesh_.tp.size() * mesh_.cp.size() * mesh_.pp.size() * mesh_.ep.size() == 1,
          "the MTP head does not go with --tp, --cp, --pp or --ep");
  require(tuning_.mtp_loss_coef == 0 || lora_.rank == 0,
          "--mtp-loss-coef does not go with LoRA, whose adapter has no place for that head");
  parameters_.close_unit();
  if (tuning_.mtp_loss_coef == 0) {
    parameters_.freeze_the_rest();
  }
  static const LoraOptions no_adapter;
  static const Tuning no_tuning;
  mtp_head_ = std::make_unique<MtpHead>(trunk.build_mtp_head(
      {parameters_, cache_layout_, config_.hidden_width, numerics_, no_adapter, mesh_, no_tuning}));
}

void Model::check_numerics() const {
  if (numerics_ == ops::Numerics::kFast) {
    return;
  }
  require(std::ranges::all_of(blocks_, &Branch::can_be_exact, &Block::branch),
          "--exact does not go with the latent, sparse or windowed attention of ",
          config_.model_type);
  require(mesh_.tp.size() == 1 && mesh_.cp.size() == 1,
          "--exact does not go with --tp or --cp, whose sums depend on how a batch is split");
  require(
      device().is_cpu() || (has_decode_kernels() && ops::norm_has_kernels(config_.hidden_width)),
      "exact mode on a GPU needs bfloat16 and a model that runs wholly on our kernels: "
      "attention heads of width 64, 128 or 256, Gated DeltaNet heads of width 128, and a "
      "hidden width of at most 8192");
}

void Model::check_tuning(const Trunk& trunk) const {
  const auto needs = [&](bool is_set, const char* option, bool has, const char* what) {
    require(!is_set || has, option, " needs a model with ", what, ", which this ",
            config_.model_type, " is not");
  };
  const bool has_experts = trunk.routing.experts > 0;
  needs(mesh_.layout.ep > 1, "--ep", has_experts, "experts");
  needs(tuning_.balance_loss_coef > 0, "--balance-loss-coef", has_experts, "experts");
  needs(tuning_.quantise_only_experts, "--quantization int4-experts", has_experts, "experts");
  needs(tuning_.selection_bias_rate > 0, "--selection-bias-rate", trunk.routing.selection_bias,
        "a selection bias in its routers");
  needs(tuning_.indexer_loss_coef > 0, "--indexer-loss-coef", trunk.has_indexers, "indexers");
  if (lora_.rank > 0) {
    require(tuning_.selection_bias_rate == 0,
            "--selection-bias-rate does not go with LoRA, whose adapter has no place for a bias");
  }
}

std::vector<const Moe*> Model::moe_layers() const {
  std::vector<const Moe*> found;
  for (const Block& block : blocks_) {
    if (const auto* moe = dynamic_cast<const Moe*>(&block.branch())) {
      found.push_back(moe);
    }
  }
  return found;
}

void Model::check_lora_targets() {
  std::vector<std::string> unmatched = lora_.targets;
  for (const SectionRef& ref : sections_of(parameters_)) {
    if (const std::string& name = ref.section().name; name.ends_with(kLoraDown)) {
      for (const auto& target : lora_.targets_of(name.substr(0, name.size() - kLoraDown.size()))) {
        std::erase(unmatched, target);
      }
    }
  }
  if (!unmatched.empty()) {
    refuse("LoRA cannot target '", unmatched.front(),
           "': no linear layer of this model has that name. Targets are such as q_proj, "
           "down_proj, experts or lm_head; the embedding and routers take no adapter, and routed "
           "experts take gate_proj and up_proj only together");
  }
}

Tensor Model::stage_input(const ops::Batch& batch, bool recomputes_tower) const {
  if (mesh_.pp.is_first()) {
    const Tensor embedded = batch.images.empty() ? embedding_->embed(batch.tokens)
                                                 : image_input_->embed(batch, recomputes_tower);
    if (embedding_scale_ != 1) {
      embedded.mul_(embedding_scale_);
    }
    return streams_ == 1 ? embedded : embedded.repeat({1, streams_});
  }
  Tensor hidden =
      at::empty({stream_rows(mesh_, batch.tokens.size(0)), residual_width()}, options());
  mesh_.pp.receive(hidden, mesh_.pp.rank() - 1);
  return hidden;
}

void Model::accumulate_embedding_grad(const ops::Batch& batch, const Tensor& d_input) const {
  const Tensor d_scaled = streams_ == 1 ? d_input : d_input.unflatten(1, {streams_, -1}).sum(1);
  const Tensor d_embedded = embedding_scale_ == 1 ? d_scaled : d_scaled * embedding_scale_;
  if (batch.images.empty()) {
    embedding_->accumulate_embedding_grad(batch.tokens, d_embedded);
  } else {
    image_input_->accumulate_text_grad(batch, d_embedded);
  }
}

Tensor Model::head_input(const Tensor& hidden, const ops::Batch& batch) const {
  const Tensor stream = collapse_ ? collapse_->forward(hidden) : hidden;
  return enter_branch(mesh_, final_norm_ ? final_norm_->forward(stream).normed : stream,
                      batch.tokens.size(0));
}

Tensor Model::forward(const ops::Batch& batch, const Cache* cache) const {
  const at::NoGradGuard no_grad;
  const Tensor hidden = run_blocks(blocks_, stage_input(batch), batch, cache);
  if (mesh_.pp.is_last()) {
    return head_input(hidden, batch);
  }
  mesh_.pp.start_sending(hidden, mesh_.pp.rank() + 1)();
  return {};
}

ops::Batch Model::make_batch(const std::vector<ops::Span>& spans) const {
  return ops::make_batch(spans, cache_layout_.conv_width, device(), numerics_);
}

int64_t Model::span_alignment() const {
  return numerics_ == ops::Numerics::kExact && device().is_cuda() ? kernels::kChunkRows : 1;
}

bool Model::has_decode_kernels() const {
  return device().is_cuda() && parameters_.options().dtype() == at::kBFloat16 &&
         std::ranges::all_of(blocks_, &Block::has_decode_kernels);
}

void Model::check_tokens(const Tokens& tokens, const char* owner, size_t index) const {
  for (const int32_t token : tokens) {
    require(token >= 0 && token < config_.vocab_size, owner, " ", index, " holds the token id ",
            token, ", outside the model's vocabulary of ", config_.vocab_size);
  }
}

void Model::check_images(const Images& images, int64_t tokens, const char* owner,
                         size_t index) const {
  require(images.empty() || has_vision(), owner, " ", index,
          " has an image, but the model was loaded without its vision tower");
  int64_t end = 0;
  for (const Image& image : images) {
    const Tensor& pixels = image.pixels;
    const int64_t side = image_token_side_;
    require(pixels.is_cpu() && pixels.scalar_type() == at::kByte && pixels.is_contiguous() &&
                std::min(image.rows, image.columns) > 0 &&
                std::max(image.rows, image.columns) <= tokens &&
                pixels.sizes().equals({image.rows * side, image.columns * side, 3}),
            owner, " ", index, " has an image that is not RGB bytes with ", side,
            " pixels to a token's side");
    require(image.first_token >= end && image.first_token <= tokens - image.tokens(), owner, " ",
            index, " has an image that overlaps another, or is cut off by its end");
    end = image.end_token();
  }
}

}  // namespace inphase
