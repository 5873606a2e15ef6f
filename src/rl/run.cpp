#include "rl/run.h"

#include <cmath>

#include "checkpoint/history.h"
#include "rl/lesson.h"
#include "rl/stopwatch.h"
#include "sample/speculation.h"

namespace inphase {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kMostSkippedInARow = 5;

RunOptions validated(RunOptions options) {
  require(options.row_count > 0, "there are no rows to train on");
  require(options.batch_size > 0, "batch_size must be positive, but is ", options.batch_size);
  require(options.updates_per_step > 0, "updates_per_step must be positive, but is ",
          options.updates_per_step);
  if (!options.supervised) {
    options.sampling.distribution.validate();
    require(!options.sampling.distribution.is_greedy(),
            "learning from replies needs a temperature above 0, or nothing new is ever tried");
  }
  options.share_prompts = options.share_prompts && options.load.tuning.predictor_loss_coef == 0;
  return options;
}

ModelFolder open_folder(const RunOptions& options) {
  return ModelFolder(options.model_folder,
                     options.random_weights ? std::optional(options.seed) : std::nullopt);
}

/// The first sample of each group.
std::vector<Example> first_samples(const std::vector<Group>& groups) {
  std::vector<Example> examples;
  for (const Group& group : groups) {
    if (group.samples.empty()) {
      continue;
    }
    const Sample& sample = group.samples.front();
    Example example = {sample.prompt, std::vector<uint8_t>(sample.prompt.size(), 0)};
    std::ranges::copy(sample.reply.tokens, std::back_inserter(example.tokens));
    std::ranges::copy(sample.loss_mask, std::back_inserter(example.loss_mask));
    example.loss_mask.resize(example.tokens.size(), 1);
    examples.push_back(std::move(example));
  }
  return examples;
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

Tensor target_factors(const std::vector<Row>& rows) {
  std::vector<float> factors;
  for (const Row& row : rows) {
    require(row.weights.empty() || row.weights.size() == row.tokens.size(), "a row has ",
            row.tokens.size(), " tokens, but ", row.weights.size(), " weights");
    for (size_t index = 1; index < row.tokens.size(); ++index) {
      if (row.loss_mask.empty() || row.loss_mask.at(index) != 0) {
        factors.push_back(row.weights.empty() ? 1 : row.weights[index]);
      }
    }
  }
  return at::tensor(at::ArrayRef(factors));
}

Run::Run(RunOptions options)
    : options_(validated(std::move(options))),
      policy_(open_folder(options_), options_.load),
      companions_(policy_, options_),
      trainee_(*policy_.model, options_.optimizer, options_.recompute),
      order_(options_.row_count, options_.shuffle, options_.seed),
      divergence_(*policy_.model, std::max(1.0F, options_.sampling.distribution.temperature),
                  options_.supervised) {
  check_speculation(*policy_.model, options_.sampling);
  if (!options_.out.empty()) {
    resume();
  }
  state_.random_weights = options_.random_weights;
  state_.lora_alpha = policy_.model->lora().rank > 0 ? policy_.model->lora().alpha : 0;
  state_.int4.reset();
  if (options_.load.tuning.quantisation.format == ops::Quantisation::Format::kInt4) {
    state_.int4 = {options_.load.tuning, options_.load.dtype};
  }
  state_.keep = options_.keep_checkpoints;
  state_.notes = options_.notes;
}

void Run::resume() {
  const Resumption found = find_sound_checkpoint(options_.out, mesh());
  remarks_ = found.remarks;
  mesh().together([&] {
    if (const std::optional<Checkpoint>& checkpoint = found.checkpoint) {
      checkpoint->restore(policy_.folder, *policy_.model, trainee_.optimizer().state());
      if (companions_.critic) {
        companions_.critic->restore(*checkpoint);
      }
      buffer_ = Buffer::read(checkpoint->folder());
      state_ = checkpoint->state();
    }
  });
  if (state_.step > 0) {
    policy_.model->parameters().publish();
    if (companions_.critic) {
      companions_.critic->publish();
    }
  }
  saved_step_ = state_.step;
  trainee_.optimizer().set_updates(state_.updates);
  checked_updates_ = all_updates_ = all_updates();
}

std::vector<Optimizer*> Run::optimizers() {
  std::vector<Optimizer*> all = {&trainee_.optimizer()};
  if (companions_.critic) {
    all.push_back(&companions_.critic->optimizer());
  }
  return all;
}

int64_t Run::all_updates() {
  int64_t count = 0;
  for (const Optimizer* optimizer : optimizers()) {
    count += optimizer->updates();
  }
  return count;
}

bool Run::run(const Hooks& hooks) {
  Referee referee(mesh(), hooks);
  saved_at_ = Clock::now();
  try {
    while (state_.step < options_.steps) {
      if (mesh().world.any(hooks.should_stop && hooks.should_stop())) {
        throw Interrupted();
      }
      const Metrics metrics = take_step(hooks, referee);
      if (hooks.after_step) {
        mesh().together([&] { hooks.after_step(state_.step, metrics); });
      }
      if (!options_.out.empty()) {
        check_step(metrics);
        save_if_due(metrics.at("perf/step_time"));
      }
    }
  } catch (const Diverged&) {
    throw;
  } catch (const Interrupted&) {
    save();
    return false;
  } catch (const SharedFailure&) {
    save();
    throw;
  } catch (...) {
    std::ranges::for_each(optimizers(), &Optimizer::discard_gradients);
    // Other ranks know nothing of this failure, and cannot join a save.
    if (mesh().world.size() == 1) {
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
  const Checkpoint checkpoint(checkpoint_folder(options_.out, state_.step));
  remove_leftovers(options_.out);
  if (state_.lora_alpha != 0) {
    checkpoint.export_adapter(options_.out / "adapter", policy_.folder, options_.model_name);
  }
  checkpoint.export_to(options_.out / "model", policy_.folder,
                       {.replace = true,
                        .keeps_small_changes = options_.load.dtype == at::kFloat,
                        .files = options_.export_files});
}

void Run::check_step(const Metrics& metrics) {
  // SFT's own loss shows when to look. A wrecked policy finds its own replies likely, so under RL
  // only the step that wrecked it can tell.
  if (!options_.supervised || mesh().world.any(skipped_in_a_row_ > 0 || divergence_.is_in_spike() ||
                                               divergence_.is_high(metrics.at("train/loss")))) {
    require_sound_weights();
  }
  const bool learnt_nothing = state_.step == options_.steps && all_updates_ == 0;
  if (skipped_in_a_row_ >= kMostSkippedInARow || (skipped_in_a_row_ > 0 && learnt_nothing)) {
    give_up(c10::str("the loss or gradient has not been finite since step ",
                     state_.step - skipped_in_a_row_ + 1));
  }
}

void Run::require_sound_weights() {
  if (checked_updates_ == all_updates_) {
    return;
  }
  policy_.sampler.make_room_for_training();
  if (const std::optional<std::string> fault = divergence_.find_fault()) {
    give_up(*fault);
  }
  checked_updates_ = all_updates_;
}

void Run::give_up(const std::string& reason) const {
  throw Diverged(c10::str(
      "the run has diverged by step ", state_.step, ": ", reason, ". ",
      saved_step_ > 0 ? c10::str("The checkpoint of step ", saved_step_, " is kept; resume from it")
                      : std::string("Nothing was saved; start again"),
      " with a lower --lr, or look for a fault in the rows, reward or loss"));
}

void Run::save_if_due(double step_seconds) {
  if (state_.step == options_.steps ||
      (options_.save_every > 0 && state_.step % options_.save_every == 0)) {
    save();
    return;
  }
  // It saves now if waiting for the end of another such step would be too late.
  const double unsaved = std::chrono::duration<double>(Clock::now() - saved_at_).count();
  if (options_.save_seconds > 0 &&
      mesh().world.any(unsaved + step_seconds > options_.save_seconds)) {
    save(/*interim=*/true);
  }
}

void Run::save(bool interim) {
  const bool weights_are_ahead = all_updates() != all_updates_;
  if (options_.out.empty() || state_.step <= saved_step_ || weights_are_ahead) {
    return;
  }
  require_sound_weights();
  if (divergence_.is_in_spike() && state_.step < options_.steps) {
    return;  // or a run that does not recover would be resumed from here
  }
  const auto add_files = [&](CheckpointWriter& writer) {
    if (companions_.critic) {
      companions_.critic->save(writer);
    }
    if (mesh().world.is_first()) {
      buffer_.write(writer);
    }
  };
  state_.interim = interim;
  Checkpoint::save(checkpoint_folder(options_.out, state_.step), state_, *policy_.model,
                   trainee_.optimizer().state(), add_files);
  saved_step_ = state_.step;
  saved_at_ = Clock::now();
  mesh().together([&] {
    // While updates fail, the older checkpoints may be the only ones that training can go on from.
    if (mesh().world.is_first() && skipped_in_a_row_ == 0) {
      prune_checkpoints(options_.out, options_.keep_checkpoints);
    }
  });
}

Metrics Run::take_step(const Hooks& hooks, Referee& referee) {
  const at::Device device = policy_.model->device();
  Stopwatch watch(device);
  mesh().traffic->clear();
  RunState next = state_;
  Buffer next_buffer = buffer_;
  Metrics metrics = options_.supervised ? supervised_step(hooks, next)
                                        : policy_step(hooks, referee, next, next_buffer);
  divergence_.end_step();
  ++next.step;
  next.updates = trainee_.optimizer().updates();
  state_ = std::move(next);
  buffer_ = std::move(next_buffer);
  all_updates_ = all_updates();
  skipped_in_a_row_ = metrics["train/skipped"] > 0 ? skipped_in_a_row_ + 1 : 0;

  metrics["perf/step_time"] = watch.lap();
  metrics.merge(greatest_use(mesh(), device));
  return metrics;
}

Metrics Run::supervised_step(const Hooks& hooks, RunState& next) {
  const std::vector<int64_t> indices = order_.take(options_.batch_size_at(state_.step), next);
  const std::vector<Row> rows = hooks.rows(indices);
  const std::vector<Example> examples = as_examples(rows);
  require(examples.size() == indices.size(), "got ", examples.size(), " rows for ", indices.size(),
          " indices");
  const Model& model = *policy_.model;
  policy_.sampler.make_room_for_training();
  if (!options_.out.empty()) {
    divergence_.begin_step(examples);
  }
  Stopwatch watch(model.device());
  MetricSums sums;
  const Tensor weights = loss_weights(examples, options_.loss_mean) * target_factors(rows);
  const SupervisedLoss loss(upload(weights, model.device()), sums);
  Metrics metrics = trainee_.update(pack(model, examples, options_.microbatch_tokens), {}, loss,
                                    sums, options_.schedule.rate(state_.step, options_.steps));

  const double seconds = watch.lap();
  metrics["perf/actor_train_time"] = seconds;
  metrics["perf/actor_train_tok_per_s"] = count_tokens(examples) / seconds;
  return metrics;
}

Metrics Run::policy_step(const Hooks& hooks, Referee& referee, RunState& next,
                         Buffer& next_buffer) {
  Stopwatch watch(policy_.model->device());
  Collector collector(policy_, options_, hooks, referee, order_, next, next_buffer, reply_memory_);
  std::vector<Group> groups = collector.collect();
  Metrics metrics = collector.metrics();
  const double waiting = watch.lap();

  policy_.sampler.make_room_for_training();
  if (!options_.out.empty()) {
    divergence_.begin_step(first_samples(groups));
  }
  metrics.merge(Lesson(*policy_.model, companions_, options_, hooks, std::move(groups), state_.step)
                    .learn(trainee_));
  const double training = watch.lap();
  metrics["perf/train_wait_time"] = waiting;
  metrics["perf/train_time"] = training;
  metrics["perf/wait_time_ratio"] = waiting / (waiting + training);
  return metrics;
}

}  // namespace inphase
