#include "rl/run.h"

#include <cmath>

#include "checkpoint/history.h"
#include "sample/speculation.h"

namespace inphase {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kMostSkippedInARow = 5;

/// The first sample of each group that this rank holds.
Held<Example> first_samples(const std::vector<Group>& groups) {
  Held<Example> examples;
  for (int64_t place = 0; place < std::ssize(groups); ++place) {
    const Group& group = groups[place];
    if (group.samples.empty()) {
      continue;
    }
    const Sample& sample = group.samples.front();
    Example example = {sample.prompt, std::vector<uint8_t>(sample.prompt.size(), 0)};
    std::ranges::copy(sample.reply.tokens, std::back_inserter(example.tokens));
    std::ranges::copy(sample.loss_mask, std::back_inserter(example.loss_mask));
    example.loss_mask.resize(example.tokens.size(), 1);
    example.images = sample.images;
    examples[place] = std::move(example);
  }
  return examples;
}

/// The most memory that any rank has used, and the most bytes that any has sent for each purpose.
Metrics greatest_use(const Mesh& mesh, at::Device device) {
  Metrics own;
  if (device.is_cuda()) {
    own["perf/peak_memory_gib"] = std::ldexp(memory_use(device).peak, -30);
  }
  for (const auto& [purpose, count] : *mesh.traffic) {
    const bool of_host = purpose == kHostBytes || purpose == kHostCollectives;
    own[(of_host ? "perf/" : "perf/sent_bytes/") + purpose] = static_cast<double>(count);
  }
  return greatest_over(mesh.world, own);
}

TrainerOptions trainer_options(const RunOptions& run) {
  TrainerOptions options = TrainerOptions::read(run, run.model_folder, run.mesh);
  options.adds_score_head =
      run.preferences && run.preferences->loss == PreferenceOptions::Loss::kBradleyTerry;
  options.optimizer.fetches_ahead = run.algorithm == nullptr || !run.algorithm->has_critic;
  return options;
}

SamplingOptions settled_sampling(const Trainer& trainer, const RunOptions& options) {
  return settle_speculation(trainer.policy().sampler.model(), options.sampling);
}

/// Exports the checkpoint of `step` to --save-hf, if that is set. Only the first rank writes.
void save_hf(Trainer& trainer, const RunOptions& options, int64_t step) {
  if (!options.is_set("save_hf")) {
    return;
  }
  constexpr std::string_view kMark = "{rollout_id}";
  std::string folder = options.text("save_hf");
  for (size_t at = folder.find(kMark); at != std::string::npos; at = folder.find(kMark)) {
    folder.replace(at, kMark.size(), std::to_string(step - 1));
  }
  trainer.export_to({.model = folder, .options = {.replace = true, .files = options.export_files}},
                    checkpoint_folder(options.out, step));
}

}  // namespace

Run::Run(RunOptions options)
    : options_(std::move(options)),
      trainer_(trainer_options(options_)),
      aux_(trainer_, options_),
      order_(options_.row_count, options_.sets, options_.flag("shuffle"),
             options_.get<uint64_t>("seed")),
      reply_memory_(sampling_mesh(), settled_sampling(trainer_, options_).speculation.is_on()),
      lowers_nll_(options_.text("algorithm") == "sft" && !options_.is_set("loss_hook")),
      divergence_(trainer_.model(), std::max(1.0F, options_.sampling.distribution.temperature),
                  lowers_nll_),
      watch_(trainer_.model().device()) {
  options_.sampling = settled_sampling(trainer_, options_);
  if (!options_.out.empty()) {
    resume();
  }
  state_.keep = options_.integer("keep_checkpoints");
  state_.metadata = options_.metadata;
}

void Run::resume() {
  const Resumption found = find_sound_checkpoint(options_.out, mesh());
  remarks_ = found.remarks;
  if (!found.checkpoint) {
    return;
  }
  const Checkpoint& checkpoint = *found.checkpoint;
  trainer_.load(checkpoint);
  aux_.load(checkpoint);
  mesh().together([&] { buffer_ = Buffer::read(checkpoint.folder(), sampling_mesh()); });
  state_ = checkpoint.state();
  saved_step_ = state_.step;
  checked_updates_ = all_updates_ = all_updates();
}

int64_t Run::all_updates() const {
  return trainer_.updates() + (aux_.critic ? aux_.critic->updates() : 0);
}

void Run::begin_step() {
  unsaved_since_ = unsaved_since_.value_or(Clock::now());
  watch_.lap();
  mesh().traffic->clear();
  next_state_ = state_;
  next_buffer_ = buffer_;
}

Range Run::own_rows() const {
  return share_of_replica(mesh(), mesh().replicas.rank(), options_.batch_size_at(state_.step));
}

std::vector<int64_t> Run::take_rows() {
  const std::vector<int64_t> all = order_.take(options_.batch_size_at(state_.step), next_state_);
  return {all.begin() + own_rows().begin, all.begin() + own_rows().end()};
}

std::vector<int64_t> Run::upcoming_rows() {
  const std::vector<std::vector<int64_t>> steps = rows_ahead(2);
  if (steps.size() < 2) {
    return {};
  }
  const std::vector<int64_t>& all = steps.back();
  const Range own = share_of_replica(mesh(), mesh().replicas.rank(), std::ssize(all));
  return {all.begin() + own.begin, all.begin() + own.end()};
}

SupervisedUpdate Run::supervised_update(std::vector<Row> rows) {
  const int64_t count = options_.batch_size_at(state_.step);
  const Range own = own_rows();
  require(std::ssize(rows) == own.size, "got ", rows.size(), " rows for ", own.size, " indices");
  Held<Example> examples;
  Held<Row> held;
  for (int64_t index = 0; index < own.size; ++index) {
    examples[own.begin + index] = as_example(rows[index]);
    held[own.begin + index] = std::move(rows[index]);
  }
  if (!options_.out.empty()) {
    trainer_.free_sampler_memory();
    divergence_.begin_step(examples, count);
  }
  return {trainer_, std::move(held), count, options_.loss_mean, options_.lr_at(state_.step)};
}

std::vector<std::vector<int64_t>> Run::rows_ahead(int64_t steps) {
  RunState state = {.epoch = state_.epoch, .rows_done = state_.rows_done};
  std::vector<std::vector<int64_t>> rows;
  for (int64_t step = state_.step; step < std::min(state_.step + steps, options_.steps); ++step) {
    rows.push_back(order_.take(options_.batch_size_at(step), state));
  }
  return rows;
}

std::shared_ptr<const Model> Run::reference() {
  const auto borrowed = [](const Model& model) {
    return std::shared_ptr<const Model>(std::shared_ptr<void>(), &model);
  };
  if (keeps_reference()) {
    return borrowed(*aux_.reference);
  }
  trainer_.free_sampler_memory();
  LoadOptions options = trainer_.options().load;
  if (options_.is_set("reference")) {
    return load_reference(options_.text("reference"), options);
  }
  if (trainer_.updates() == 0) {
    return borrowed(trainer_.model());
  }
  options.trainable = false;
  return trainer_.source().load(options);
}

Metrics Run::preference_update(PreferenceBatch& batch,
                               const std::optional<Tensor>& reference_scores) {
  order_.take(batch.count(), next_state_);
  if (!options_.out.empty()) {
    divergence_.begin_step(batch.favoured(), batch.count());
  }
  return batch.update(reference_scores, options_.lr_at(state_.step));
}

Collected Run::collect(const RolloutHooks& hooks, RewardQueue& rewards) {
  Collector collector(trainer_, options_, hooks, rewards, order_, next_state_, next_buffer_,
                      reply_memory_);
  std::vector<Group> groups = collector.collect();
  hand_to_trainer(mesh(), groups);
  waiting_seconds_ = watch_.lap();
  return {std::move(groups), collector.metrics()};
}

std::unique_ptr<PolicyUpdate> Run::policy_update(std::vector<Group> groups, const Review& review,
                                                 Shown shown) {
  if (!options_.out.empty()) {
    trainer_.free_sampler_memory();
    divergence_.begin_step(first_samples(groups), std::ssize(groups));
  }
  return std::make_unique<PolicyUpdate>(trainer_, aux_, options_, std::move(groups), review,
                                        state_.step, shown);
}

Metrics Run::end_step(Metrics metrics) {
  divergence_.end_step();
  ++next_state_.step;
  state_ = std::move(next_state_);
  buffer_ = std::exchange(next_buffer_, {});
  all_updates_ = all_updates();
  skipped_in_a_row_ = metrics["train/skipped"] > 0 ? skipped_in_a_row_ + 1 : 0;
  if (const int64_t every = options_.integer("ref_update_every");
      every > 0 && state_.step % every == 0) {
    aux_.update_reference(trainer_);
  }

  const double training = watch_.lap();
  metrics["perf/step_time"] = waiting_seconds_ + training;
  if (options_.algorithm != nullptr) {
    metrics["perf/train_wait_time"] = waiting_seconds_;
    metrics["perf/train_time"] = training;
    metrics["perf/wait_time_ratio"] = waiting_seconds_ / (waiting_seconds_ + training);
  }
  metrics.merge(greatest_use(mesh(), trainer_.model().device()));
  return metrics;
}

void Run::check_step(const Metrics& metrics) {
  // Under SFT, the training loss shows when a check is needed. RL checks after every step, because
  // a collapsed policy still finds its own later replies likely.
  if (!lowers_nll_ || mesh().world.any(skipped_in_a_row_ > 0 || divergence_.is_in_spike() ||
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
  trainer_.free_sampler_memory();
  if (const std::optional<std::string> fault = divergence_.find_fault()) {
    give_up(*fault);
  }
  checked_updates_ = all_updates_;
}

void Run::give_up(const std::string& reason) {
  finish_saving();
  throw Diverged(c10::str(
      "the run has diverged by step ", state_.step, ": ", reason, ". ",
      saved_step_ > 0 ? c10::str("The checkpoint of step ", saved_step_, " is kept; resume from it")
                      : std::string("Nothing was saved; start again"),
      " with a lower --lr, or look for a fault in the rows, reward or loss"));
}

void Run::save_if_due(const Metrics& metrics) {
  if (options_.out.empty()) {
    return;
  }
  if (saving_ && saving_->is_written()) {
    finish_saving();
  }
  check_step(metrics);
  const int64_t every = options_.integer("save_every");
  if (state_.step == options_.steps || (every > 0 && state_.step % every == 0)) {
    // An export reads the checkpoint, and so has to wait for it.
    const bool is_exported = state_.step == options_.steps || options_.is_set("save_hf");
    start_saving(/*interim=*/false, /*may_go_on=*/!is_exported);
    if (saved_step_ == state_.step && state_.step < options_.steps) {
      mesh().together([&] { save_hf(trainer_, options_, state_.step); });
    }
    return;
  }
  // Save now if one more step of this length would exceed --save-minutes.
  const auto now = Clock::now();
  const double unsaved = std::chrono::duration<double>(now - unsaved_since_.value_or(now)).count();
  const double limit = 60 * options_.number("save_minutes");
  if (limit > 0 && mesh().world.any(unsaved + metrics.at("perf/step_time") > limit)) {
    start_saving(/*interim=*/true, /*may_go_on=*/true);
  }
}

void Run::save() {
  finish_saving();
  start_saving(/*interim=*/false, /*may_go_on=*/false);
}

void Run::start_saving(bool interim, bool may_go_on) {
  const bool weights_are_ahead = all_updates() != all_updates_;
  if (options_.out.empty() || state_.step <= saved_step_ || weights_are_ahead) {
    return;
  }
  require_sound_weights();
  if (divergence_.is_in_spike() && state_.step < options_.steps) {
    return;  // otherwise a run that never recovers would resume from this spike
  }
  finish_saving();
  const Path folder = checkpoint_folder(options_.out, state_.step);
  mesh().together([&] {
    if (mesh().world.is_first()) {
      remove_leftovers(folder.parent_path());
    }
  });
  state_.interim = interim;
  const auto add_files = [&](CheckpointWriter& writer) {
    aux_.save(writer);
    buffer_.write(writer, sampling_mesh());
  };
  saving_ = trainer_.start_saving(folder, state_, add_files, may_go_on);
  saved_step_ = state_.step;
  unsaved_since_ = Clock::now();
  // While updates fail, the older checkpoints may be the only ones that training can go on from.
  may_prune_ = skipped_in_a_row_ == 0;
  if (!saving_->is_in_background()) {
    finish_saving();
  }
}

void Run::finish_saving() {
  if (!saving_) {
    return;
  }
  std::exchange(saving_, nullptr)->finish();
  mesh().together([&] {
    if (mesh().world.is_first() && may_prune_) {
      prune_checkpoints(options_.out, state_.keep);
    }
  });
}

void Run::export_results() {
  const Path& out = options_.out;
  if (out.empty() || !mesh().world.is_first()) {
    return;
  }
  remove_leftovers(out);
  trainer_.export_to({.model = options_.flag("merge") ? out / "model" : Path(),
                      .adapter = trainer_.model().lora().rank > 0 ? out / "adapter" : Path(),
                      .base_name = options_.model_name,
                      .options = {.replace = true, .files = options_.export_files}},
                     checkpoint_folder(out, state_.step));
  save_hf(trainer_, options_, state_.step);
}

}  // namespace inphase
