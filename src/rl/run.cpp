#include "rl/run.h"

#include <chrono>
#include <cmath>

#include "core/device.h"
#include "core/error.h"
#include "rl/replicas.h"
#include "train/side_losses.h"

namespace inphase {
namespace {

/// Measures phases in wall-clock seconds, the device's queued work included.
class Stopwatch {
 public:
  explicit Stopwatch(at::Device device) : device_(device) {}

  double lap() {
    synchronize(device_);
    const auto now = std::chrono::steady_clock::now();
    return std::chrono::duration<double>(now - std::exchange(start_, now)).count();
  }

 private:
  at::Device device_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

RunOptions validated(RunOptions options) {
  require(options.row_count > 0, "there are no rows to train on");
  require(options.batch_size > 0, "batch_size must be positive, but is ", options.batch_size);
  require(options.updates_per_step > 0, "updates_per_step must be positive, but is ",
          options.updates_per_step);
  if (options.algorithm == RunOptions::Algorithm::kGrpo) {
    options.sampling.distribution.validate();
    require(!options.sampling.distribution.is_greedy(),
            "GRPO needs a temperature above 0, or every reply of a group is the same");
    require(options.sampling.group_size > 1,
            "GRPO needs a group_size of 2 or more, since it compares the replies to one prompt");
  }
  return options;
}

ModelFolder open_folder(const RunOptions& options) {
  return ModelFolder(options.model_folder,
                     options.random_weights ? std::optional(options.seed) : std::nullopt);
}

double count_tokens(const std::vector<Example>& examples) {
  size_t count = 0;
  for (const Example& example : examples) {
    count += example.tokens.size();
  }
  return static_cast<double>(count);
}

/// The most memory that any rank has used, and the most bytes that any has sent for each purpose.
Metrics greatest_use(const Mesh& mesh, at::Device device) {
  Metrics own;
  if (device.is_cuda()) {
    own["perf/peak_memory_gib"] = std::ldexp(memory_use(device).peak, -30);
  }
  for (const auto& [purpose, bytes] : *mesh.traffic) {
    own["perf/sent_bytes/" + purpose] = static_cast<double>(bytes);
  }
  Metrics greatest;
  for (const Json& message : mesh.world.share(own)) {
    for (const auto& [name, value] : message.items()) {
      greatest[name] = std::max(greatest[name], value.get<double>());
    }
  }
  return greatest;
}

/// The hooks as a rollout of these rows sees them.
Judge judge_of(const Hooks& hooks, const std::vector<int64_t>& indices) {
  const auto checked_rewards = [&](std::vector<int64_t> rows, const std::vector<Reply>& replies) {
    for (int64_t& row : rows) {
      row = indices[row];
    }
    std::vector<double> rewards = hooks.rewards(rows, replies);
    require(rewards.size() == rows.size(), "got ", rewards.size(), " rewards for ", rows.size(),
            " replies");
    for (size_t i = 0; i < rewards.size(); ++i) {
      require(std::isfinite(rewards[i]), "the reward of a reply to row ", rows[i], " is ",
              rewards[i]);
    }
    return rewards;
  };
  return {checked_rewards, hooks.should_stop};
}

/// The model as it is now, without any adapter. Weights that will not change are not copied.
std::unique_ptr<Model> make_reference(const Policy& policy, LoadOptions options) {
  options.lora = {};
  std::unique_ptr<Model> reference = policy.folder.declare(options);
  auto next = reference->parameters().begin();
  for (const Parameter& source : policy.model->parameters()) {
    if (source.spec().of_adapter) {
      continue;
    }
    (next++)->take_values(source);
  }
  return reference;
}

/// For a model that routes freely.
std::vector<Microbatch> without_replay(std::vector<Microbatch> microbatches) {
  for (Microbatch& microbatch : microbatches) {
    microbatch.batch.routing = {};
  }
  return microbatches;
}

}  // namespace

std::vector<Example> as_examples(const std::vector<Row>& rows) {
  std::vector<Example> examples;
  examples.reserve(rows.size());
  for (const Row& row : rows) {
    examples.push_back({row.tokens, row.loss_mask});
  }
  return examples;
}

std::vector<Prompt> as_prompts(const std::vector<Row>& rows) {
  std::vector<Prompt> prompts;
  prompts.reserve(rows.size());
  for (const Row& row : rows) {
    prompts.push_back({row.tokens, row.max_new_tokens});
  }
  return prompts;
}

Run::Run(RunOptions options)
    : options_(validated(std::move(options))),
      policy_(open_folder(options_), options_.load),
      optimizer_(policy_.model->parameters(), options_.optimizer),
      order_(options_.row_count, options_.shuffle, options_.seed) {
  if (options_.algorithm == RunOptions::Algorithm::kGrpo && options_.policy_loss.kl_coef > 0) {
    reference_ = make_reference(policy_, options_.load);
  }
  if (!options_.out.empty()) {
    resume();
  }
  state_.random_weights = options_.random_weights;
  state_.lora_alpha = policy_.model->lora().rank > 0 ? policy_.model->lora().alpha : 0;
  state_.int4.reset();
  if (options_.load.tuning.quantisation.format == ops::Quantisation::Format::kInt4) {
    state_.int4 = {options_.load.tuning, options_.load.dtype};
  }
  state_.notes = options_.notes;
}

void Run::resume() {
  mesh().together([&] {
    if (const std::optional<Checkpoint> checkpoint = Checkpoint::latest(options_.out)) {
      checkpoint->restore(policy_.folder, *policy_.model, optimizer_.state());
      state_ = checkpoint->state();
    }
  });
  require(!mesh().world.any(state_.step != mesh().world.least(state_.step)),
          "the ranks see different checkpoints in ", options_.out.string(),
          ", which must be on a file system that they all share");
  if (state_.step > 0) {
    policy_.model->parameters().publish();
  }
  saved_step_ = state_.step;
  optimizer_.set_updates(state_.updates);
}

bool Run::run(const Hooks& hooks) {
  try {
    while (state_.step < options_.steps) {
      if (mesh().world.any(hooks.should_stop && hooks.should_stop())) {
        throw Interrupted();
      }
      const Metrics metrics = take_step(hooks);
      if (hooks.after_step) {
        mesh().together([&] { hooks.after_step(state_.step, metrics); });
      }
      if (options_.save_every > 0 && state_.step % options_.save_every == 0) {
        save();
      }
    }
  } catch (const Interrupted&) {
    save();
    return false;
  } catch (const SharedFailure&) {
    save();
    throw;
  } catch (...) {
    optimizer_.discard_gradients();
    // Other ranks know nothing of this failure, and cannot join a save.
    if (!mid_update_ && mesh().world.size() == 1) {
      save();
    }
    throw;
  }
  save();
  if (!options_.out.empty() && mesh().world.is_first()) {
    export_results();
  }
  return true;
}

void Run::export_results() const {
  // The checkpoint has the whole model under any layout, and gives it one tensor at a time.
  const std::optional<Checkpoint> checkpoint = Checkpoint::latest(options_.out);
  if (!checkpoint) {
    refuse("the last checkpoint has gone from ", options_.out.string());
  }
  remove_leftovers(options_.out);
  if (const std::optional<Adapter> adapter = checkpoint->adapter()) {
    adapter->write(options_.out / "adapter", policy_.folder.prefix(), options_.model_name);
  }
  checkpoint->export_to(options_.out / "model", policy_.folder, {.replace = true});
}

void Run::save() {
  if (!options_.out.empty() && state_.step > saved_step_) {
    Checkpoint::save(options_.out, state_, *policy_.model, optimizer_.state(),
                     options_.keep_checkpoints);
    saved_step_ = state_.step;
  }
}

Metrics Run::take_step(const Hooks& hooks) {
  const at::Device device = policy_.model->device();
  Stopwatch watch(device);
  mesh().traffic->clear();
  RunState next = state_;
  const std::vector<int64_t> indices = order_.take(options_.batch_size, next);
  const std::vector<Row> rows = hooks.rows(indices);
  require(rows.size() == indices.size(), "got ", rows.size(), " rows for ", indices.size(),
          " indices");
  Metrics metrics = options_.algorithm == RunOptions::Algorithm::kSft
                        ? supervised_step(rows)
                        : policy_step(rows, indices, hooks);
  ++next.step;
  next.updates = optimizer_.updates();
  state_ = std::move(next);
  mid_update_ = false;

  metrics["perf/step_time"] = watch.lap();
  metrics.merge(greatest_use(mesh(), device));
  return metrics;
}

Metrics Run::optimize(std::vector<Microbatch> microbatches, ops::Distribution distribution,
                      const TokenLoss& loss, const MetricSums& sums) {
  const SideLosses side_losses(*policy_.model, microbatches);
  const double recomputed =
      accumulate_gradients(*policy_.model, microbatches, distribution, loss, options_.recompute);
  const double lr = options_.schedule.rate(state_.step, options_.steps);
  mid_update_ = true;
  const UpdateReport report = optimizer_.update(lr);
  if (report.applied) {
    side_losses.update_selection_biases();
  }

  Metrics metrics = sums.read(mesh());
  metrics.merge(side_losses.report());
  metrics.try_emplace("train/loss", 0);
  metrics["train/grad_norm"] = report.grad_norm;
  metrics["train/skipped"] = report.applied ? 0 : 1;
  metrics["train/lr-pg_0"] = lr;
  metrics["perf/recomputed_blocks_ratio"] = recomputed;
  return metrics;
}

Metrics Run::supervised_step(const std::vector<Row>& rows) {
  const Model& model = *policy_.model;
  Stopwatch watch(model.device());
  policy_.sampler.make_room_for_training();
  const std::vector<Example> examples = as_examples(rows);
  const std::vector<Microbatch> microbatches = pack(model, examples, options_.microbatch_tokens);
  MetricSums sums;
  const SupervisedLoss loss(upload(loss_weights(examples, options_.loss_mean), model.device()),
                            sums);
  Metrics metrics = optimize(microbatches, {}, loss, sums);

  const double seconds = watch.lap();
  metrics["perf/actor_train_time"] = seconds;
  metrics["perf/actor_train_tok_per_s"] = count_tokens(examples) / seconds;
  return metrics;
}

std::vector<Run::Update> Run::prepare_updates(const Rollout& rollout) {
  const Model& model = *policy_.model;
  const ops::Distribution distribution = options_.sampling.distribution;
  const int64_t replies = std::ssize(rollout.replies);
  const int64_t count = std::min(options_.updates_per_step, replies);
  std::vector<Update> updates;
  for (int64_t index = 0; index < count; ++index) {
    const int64_t first = replies * index / count;
    const int64_t last = replies * (index + 1) / count;
    const std::vector<Example> examples = rollout.examples(first, last, options_.share_prompts);
    Update update = {pack(model, examples, options_.microbatch_tokens),
                     rollout.targets(first, last, model.device())};
    update.targets.weights = upload(loss_weights(examples, options_.loss_mean), model.device());
    // The first update's own forward pass runs on the weights that sampled.
    if (index > 0) {
      update.targets.old_logprobs = score(model, update.microbatches, distribution);
    }
    if (reference_) {
      update.targets.reference_logprobs =
          score(*reference_, without_replay(update.microbatches), distribution);
    }
    updates.push_back(std::move(update));
  }
  return updates;
}

Metrics Run::policy_step(const std::vector<Row>& rows, const std::vector<int64_t>& indices,
                         const Hooks& hooks) {
  Stopwatch watch(policy_.model->device());
  SamplingOptions sampling = options_.sampling;
  sampling.seed = RandomKey(options_.seed).with("rollout").with(state_.step).bits();
  sampling.keep_routes = options_.routing_replay;
  Rollout rollout = {.prompts = as_prompts(rows)};
  const double rollout_seconds =
      collect_everywhere(policy_, sampling, judge_of(hooks, indices), rollout);
  rollout.advantages =
      group_advantages(rollout.rewards, sampling.group_size, options_.std_normalization);
  Metrics metrics = rollout.metrics();
  metrics["perf/rollout_time"] = rollout_seconds;
  metrics["perf/tokens_per_gpu_per_sec"] = static_cast<double>(rollout.reply_tokens()) /
                                           rollout_seconds /
                                           static_cast<double>(mesh().world.size());
  metrics["perf/reward_time"] = watch.lap() - rollout_seconds;

  policy_.sampler.make_room_for_training();
  const std::vector<Update> updates = prepare_updates(rollout);
  metrics["perf/log_probs_time"] = watch.lap();

  for (const Update& update : updates) {
    MetricSums sums;
    const PolicyLoss loss(update.targets, options_.policy_loss, sums);
    for (const auto& [name, value] :
         optimize(update.microbatches, sampling.distribution, loss, sums)) {
      metrics[name] += value / static_cast<double>(updates.size());
    }
  }
  const double train_seconds = watch.lap();
  metrics["train/skipped"] = metrics["train/skipped"] > 0 ? 1 : 0;
  metrics["perf/actor_train_time"] = train_seconds;
  metrics["perf/actor_train_tok_per_s"] =
      count_tokens(rollout.examples(0, std::ssize(rollout.replies), /*share_prompts=*/false)) /
      train_seconds;
  return metrics;
}

}  // namespace inphase
