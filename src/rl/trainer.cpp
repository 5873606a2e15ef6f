#include "rl/trainer.h"

#include <c10/util/ScopeExit.h>

#include "core/device.h"
#include "train/side_losses.h"

namespace inphase {
namespace {

HostShares read_host_shares(const Options& options) {
  const Json shares = options.get_if_set<Json>("host_shares").value_or(Json::object());
  return {.optimizer = options.flag("optimizer_on_host") ? 1.0 : shares.value("optimizer", 0.0),
          .gradients = shares.value("gradients", 0.0),
          .reference = shares.value("reference", 0.0)};
}

OptimizerOptions read_optimizer(const Options& options) {
  using Kind = OptimizerOptions::Kind;
  return {
      .kind = options.choose<Kind>(
          "optimizer", {{"adamw", Kind::kAdamW}, {"sgd", Kind::kSgd}, {"muon", Kind::kMuon}}),
      .beta1 = options.number("adam_beta1"),
      .beta2 = options.number("adam_beta2"),
      .eps = options.number("adam_eps"),
      .weight_decay = options.number("weight_decay"),
      .clip_grad = options.number("clip_grad"),
      .moment_dtype = parse_dtype(options.text("moment_dtype")),
      .seed = options.get<uint64_t>("seed"),
      .on_host = read_host_shares(options),
      .muon = {options.number("muon_momentum"), options.text("muon_scale") == "match_rms_adamw"},
  };
}

Tuning read_tuning(const Options& options) {
  Tuning tuning = {.balance_loss_coef = options.get_if_set<double>("balance_loss_coef").value_or(0),
                   .selection_bias_rate = options.number("selection_bias_rate"),
                   .indexer_loss_coef = options.number("indexer_loss_coef"),
                   .mtp_loss_coef = options.number("mtp_loss_coef")};
  tuning.widens = options.flag("widen_weights");
  tuning.has_mtp_head = tuning.mtp_loss_coef > 0 || options.text("speculate") == "mtp";
  tuning.vision = options.choose<Vision>(
      "vision",
      {{"auto", Vision::kNone}, {"frozen", Vision::kFrozen}, {"train", Vision::kTrained}});
  tuning.set_quantisation(options.text("quantization"), options.integer("int4_group_size"));
  return tuning;
}

// These are functions, and not nested braces: if a later member's initialiser throws, g++ 12
// destroys a nested aggregate twice.

LoraOptions read_lora(const Options& options) {
  return {.rank = options.integer("lora_rank"),
          .alpha = options.get_if_set<double>("lora_alpha").value_or(0),
          .targets = options.get<std::vector<std::string>>("lora_targets"),
          .experts = options.flag("lora_experts")};
}

Freezing read_freezing(const Options& options) {
  return {.only_trained = options.get<std::vector<std::string>>("train_only"),
          .frozen = options.get<std::vector<std::string>>("freeze")};
}

LoadOptions read_load(const Options& options, Mesh mesh) {
  return {.device = parse_device(options.text("device")),
          .dtype = parse_dtype(options.text("dtype")),
          .numerics = options.flag("exact") ? ops::Numerics::kExact : ops::Numerics::kFast,
          .lora = read_lora(options),
          .lora_seed = options.get<uint64_t>("seed"),
          .adapter = options.get_if_set<std::string>("adapter").value_or(""),
          .mesh = std::move(mesh),
          .tuning = read_tuning(options),
          .freezing = read_freezing(options)};
}

ModelFolder open_folder(const TrainerOptions& options) {
  ModelFolder folder(options.model_folder, options.random_seed);
  return options.adds_score_head ? folder.with_score_head() : folder;
}

}  // namespace

TrainerOptions TrainerOptions::read(const Options& options, Path model_folder, Mesh mesh) {
  const auto seed = options.get<uint64_t>("seed");
  return {
      .model_folder = std::move(model_folder),
      .load = read_load(options, std::move(mesh)),
      .random_seed = options.flag("random_weights") ? std::optional(seed) : std::nullopt,
      .microbatch_tokens =
          options.get_if_set<int64_t>("microbatch_tokens").value_or(kMicrobatchTokens),
      .recompute = parse_recompute(options.text("recompute")),
      .share_prompts = options.flag("share_prompts"),
      .optimizer = read_optimizer(options),
  };
}

Trainer::Trainer(TrainerOptions options)
    : options_(std::move(options)),
      policy_(open_folder(options_), options_.load),
      optimizer_(policy_.model->parameters(), options_.optimizer,
                 [this](const Section& section) { return source().matrices_in(section); }) {
  offload_gradients(*policy_.model, options_.optimizer.on_host.gradients);
}

std::vector<Reply> Trainer::sample(const std::vector<Prompt>& prompts,
                                   const SamplingOptions& options, const Watcher& watcher) {
  return sample_for(Audience::kAllRanks, policy_, prompts, options, watcher);
}

double Trainer::sample_turns(const SamplingOptions& options, const Conversation& conversation,
                             const std::function<bool()>& should_stop) {
  return converse(policy_, options, conversation, should_stop);
}

std::vector<Example> Trainer::with_allowed_sharing(std::vector<Example> examples) const {
  // The MTP head needs each row's next token, but a shared prompt's last row has several.
  if (!options_.share_prompts || model().tuning().mtp_loss_coef > 0) {
    for (Example& example : examples) {
      example.shared_tokens = 0;
    }
  }
  return examples;
}

std::vector<Microbatch> Trainer::pack(std::vector<Example> examples) {
  free_sampler_memory();
  return inphase::pack(model(), with_allowed_sharing(std::move(examples)),
                       options_.microbatch_tokens);
}

std::vector<Microbatch> Trainer::pack_own(std::vector<Example> examples) {
  free_sampler_memory();
  return inphase::pack_own(model(), with_allowed_sharing(std::move(examples)),
                           options_.microbatch_tokens);
}

std::vector<int64_t> Trainer::added_rows(std::vector<Example> examples) const {
  return inphase::added_rows(model(), with_allowed_sharing(std::move(examples)));
}

Scores Trainer::forward(const std::vector<Microbatch>& microbatches,
                        ops::Distribution distribution) const {
  return score(model(), microbatches, distribution);
}

Metrics Trainer::forward_backward(std::vector<Microbatch> microbatches, const TokenLoss& loss,
                                  ops::Distribution distribution) {
  distribution.validate();
  require_whole_gradient();
  GradientReduction& reduction = reduction_ ? *reduction_ : reduction_.emplace(*policy_.model);
  ++passes_;
  try {
    const SideLosses side_losses(model(), microbatches);
    const double recomputed = accumulate_gradients(*policy_.model, microbatches, distribution, loss,
                                                   options_.recompute, reduction);
    if (const Tensor& load = side_losses.load(); load.defined()) {
      expert_load_ = expert_load_.defined() ? expert_load_ + load : load;
    }
    Metrics metrics = side_losses.report();
    metrics["perf/recomputed_blocks_ratio"] = recomputed;
    return metrics;
  } catch (...) {
    drop_last_pass();
    throw;
  }
}

void Trainer::drop_last_pass() {
  const bool had_earlier_passes = passes_ > 1;
  zero_grad();
  lost_gradient_ = had_earlier_passes;
}

void Trainer::require_whole_gradient() const {
  require(!lost_gradient_,
          "a forward_backward did not finish, and the gradient of the calls before it is lost; "
          "call zero_grad, and repeat them");
}

UpdateReport Trainer::optim_step(double lr) {
  require_whole_gradient();
  if (!reduction_) {
    refuse("there is no gradient to step on; call forward_backward first");
  }
  const auto clear = c10::make_scope_exit([&] { zero_grad(); });
  reduction_->finish();
  const UpdateReport report = optimizer_.update(lr);
  if (report.applied) {
    update_selection_biases(model(), expert_load_);
  }
  return report;
}

void Trainer::zero_grad() {
  optimizer_.discard_gradients();
  reduction_.reset();
  expert_load_ = Tensor();
  passes_ = 0;
  lost_gradient_ = false;
}

RunState Trainer::with_own_state(RunState progress) const {
  const Tuning& tuning = options_.load.tuning;
  progress.updates = updates();
  progress.random_weights = options_.random_seed.has_value();
  progress.lora_alpha = model().lora().rank > 0 ? model().lora().alpha : 0;
  progress.int4.reset();
  if (tuning.quantisation.format == ops::Quantisation::Format::kInt4) {
    progress.int4 = {tuning, options_.load.dtype};
  }
  return progress;
}

std::unique_ptr<Saving> Trainer::start_saving(const Path& folder, const RunState& progress,
                                              const Saving::AddFiles& add_files, bool may_go_on) {
  return std::make_unique<Saving>(folder, with_own_state(progress), *policy_.model,
                                  optimizer_.state(), add_files, may_go_on);
}

void Trainer::load(const Checkpoint& checkpoint) {
  zero_grad();
  model().parameters().visiting_state().leave();
  if (options_.random_seed && checkpoint.holds_vision_tower()) {
    policy_.load_vision_tower();
  }
  mesh().together([&] { checkpoint.restore(source(), *policy_.model, optimizer_.state()); });
  optimizer_.set_updates(checkpoint.state().updates);
  policy_.model->parameters().publish();
}

std::vector<SavedTensor> Trainer::trained_masters() {
  std::vector<SavedTensor> masters;
  for (const SectionRef& ref : sections_of(policy_.model->parameters())) {
    if (!ref.parameter->is_frozen() || options_.random_seed) {
      masters.push_back({ref.section().name, ref, ref.parameter->owned()});
    }
  }
  return masters;
}

void Trainer::save_beside(CheckpointWriter& writer, const std::string& name) {
  writer.queue_shards(name + "-weights", trained_masters(), /*as_masters=*/true);
  writer.queue_shards(name + "-optimizer", optimizer_.state(), /*as_masters=*/false);
  if (writer.rank == 0) {
    writer.write_json(name + ".json", {{"updates", updates()}});
  }
}

void Trainer::load_beside(const Checkpoint& checkpoint, const std::string& name) {
  mesh().together([&] {
    const Path& folder = checkpoint.folder();
    const Path state = folder / (name + ".json");
    const Json updates = read_json_object(state).value("updates", Json());
    require(updates.is_number_unsigned(), state.string(), " is corrupt: 'updates' is not a count");
    StoredShards(folder, name + "-weights", checkpoint.state().ranks).fill(trained_masters());
    StoredShards(folder, name + "-optimizer", checkpoint.state().ranks).fill(optimizer_.state());
    optimizer_.set_updates(updates.get<int64_t>());
  });
  policy_.model->parameters().publish();
}

void Trainer::export_to(Export request, const Path& saved) {
  request.options.keeps_small_changes = options_.load.dtype == at::kFloat;
  const auto write = [&](const Path& folder) {
    if (!mesh().world.is_first()) {
      return;
    }
    const Checkpoint checkpoint(folder);
    if (!request.adapter.empty()) {
      checkpoint.export_adapter(request.adapter, source(), request.base_name);
    }
    if (!request.model.empty()) {
      checkpoint.export_to(request.model, source(), request.options);
    }
  };
  if (!saved.empty()) {
    write(saved);  // the other ranks need not wait, however long it takes
    return;
  }
  const Path& destination = request.model.empty() ? request.adapter : request.model;
  std::optional<StagedFolder> scratch;  // never committed, so its destructor deletes it
  const Json name = ask_first_rank(mesh(), [&] {
    require_vacant(destination);
    return scratch.emplace(destination.string() + "-weights").path().filename().string();
  });
  const Path folder = destination.parent_path() / name.get<std::string>() / "checkpoint";
  Saving(folder, with_own_state({}), *policy_.model, {}, {}, /*may_go_on=*/false).finish();
  mesh().together([&] { write(folder); });
}

std::shared_ptr<WeightSnapshot> Trainer::snapshot() {
  return std::make_shared<WeightSnapshot>(*policy_.model, source());
}

Metrics update_once(Trainer& trainer, std::vector<Microbatch> microbatches, const TokenLoss& loss,
                    const MetricSums& sums, double lr, ops::Distribution distribution) {
  Metrics metrics = trainer.forward_backward(std::move(microbatches), loss, distribution);
  const UpdateReport report = trainer.optim_step(lr);
  metrics.merge(sums.read(trainer.mesh()));
  metrics.try_emplace("train/loss", 0);
  metrics["train/grad_norm"] = report.grad_norm;
  metrics["train/skipped"] = report.applied ? 0 : 1;
  metrics["train/lr-pg_0"] = lr;
  return metrics;
}

Metrics update_once(Trainer& trainer, std::vector<Microbatch> microbatches,
                    const LossGradient& gradient, double lr, ops::Distribution distribution) {
  const GivenGradient loss(gradient, trainer.model().device());
  Metrics metrics = gradient.metrics;
  metrics.merge(update_once(trainer, std::move(microbatches), loss, {}, lr, distribution));
  return metrics;
}

}  // namespace inphase
