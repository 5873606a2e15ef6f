#include "rl/critic.h"

#include "core/device.h"

namespace inphase {
namespace {

constexpr const char* kStateFile = "critic.json";
constexpr const char* kMastersStem = "critic-weights";
constexpr const char* kMomentsStem = "critic-optimizer";

LoadOptions critic_load_options(const Policy& policy, LoadOptions options) {
  options.lora = policy.model->lora();
  options.adapter.clear();
  options.tuning = {};
  options.output = Output::kValues;
  return options;
}

}  // namespace

Critic::Critic(const Policy& policy, const RunOptions& options)
    : options_(options),
      model_(policy.folder.load(critic_load_options(policy, options.load))),
      trainee_(*model_, options.optimizer, options.recompute) {}

Tensor Critic::values(const std::vector<Microbatch>& microbatches) const {
  return score(*model_, without_replay(microbatches), {}).logprobs;
}

Metrics Critic::update(const std::vector<Microbatch>& microbatches,
                       const ValueLoss::Targets& targets, int64_t steps_done) {
  const auto send = [&](const Tensor& values) {
    return upload(values.to(at::kFloat), model_->device());
  };
  MetricSums sums;
  const ValueLoss loss({send(targets.weights), send(targets.returns), send(targets.old_values)},
                       options_.critic.value_clip, sums);
  Schedule schedule = options_.schedule;
  schedule.min_lr *= schedule.lr > 0 ? options_.critic.lr / schedule.lr : 0;
  schedule.lr = options_.critic.lr;
  Metrics all = trainee_.update(without_replay(microbatches), {}, loss, sums,
                                schedule.rate(steps_done, options_.steps));
  return {{"train/value_loss", all["train/value_loss"]},
          {"train/value_clipfrac", all["train/value_clipfrac"]},
          {"train/critic-grad_norm", all["train/grad_norm"]},
          {"train/critic-lr-pg_0", all["train/lr-pg_0"]},
          {"train/skipped", all["train/skipped"]}};
}

std::vector<SavedTensor> Critic::masters() const {
  std::vector<SavedTensor> masters;
  for (const SectionRef& ref : sections_of(model_->parameters())) {
    if (!ref.parameter->is_frozen() || options_.random_weights) {
      masters.push_back({ref.section().name, ref, ref.parameter->owned()});
    }
  }
  return masters;
}

void Critic::save(CheckpointWriter& writer) const {
  writer.write_pieces(kMastersStem, masters(), /*as_masters=*/true);
  writer.write_pieces(kMomentsStem, trainee_.optimizer().state(), /*as_masters=*/false);
  if (writer.rank == 0) {
    writer.write_json(kStateFile, {{"updates", trainee_.optimizer().updates()}});
  }
}

void Critic::restore(const Checkpoint& checkpoint) {
  const Path& folder = checkpoint.folder();
  const Json updates = read_json_object(folder / kStateFile).value("updates", Json());
  require(updates.is_number_unsigned(), (folder / kStateFile).string(),
          " is corrupt: 'updates' is not a count");
  StoredPieces(folder, kMastersStem, checkpoint.state().ranks).fill(masters());
  StoredPieces(folder, kMomentsStem, checkpoint.state().ranks).fill(optimizer().state());
  optimizer().set_updates(updates.get<int64_t>());
}

}  // namespace inphase
