#include "rl/aux_models.h"

namespace inphase {
namespace {

/// The model as it is now, without any adapter. Weights that will not change are not copied.
std::unique_ptr<Model> make_reference(const Trainer& policy) {
  LoadOptions options = policy.options().load;
  options.lora = {};
  std::unique_ptr<Model> reference = policy.source().declare(options);
  auto next = reference->parameters().begin();
  for (const Parameter& source : policy.model().parameters()) {
    if (source.spec().of_adapter) {
      continue;
    }
    (next++)->take_values(source);
  }
  return reference;
}

std::unique_ptr<Model> load_teacher(const Path& folder, const LoadOptions& policy) {
  try {
    return ModelFolder(folder).load({.device = policy.device,
                                     .dtype = policy.dtype,
                                     .trainable = false,
                                     .numerics = policy.numerics,
                                     .mesh = policy.mesh});
  } catch (const InputError& error) {
    refuse("--teacher: ", error.what());
  }
}

std::unique_ptr<Trainer> make_critic(const Trainer& policy) {
  TrainerOptions options = policy.options();
  options.load.lora = policy.model().lora();
  options.load.adapter.clear();
  options.load.tuning = {};
  options.load.output = Output::kValues;
  return std::make_unique<Trainer>(std::move(options));
}

}  // namespace

AuxModels::AuxModels(const Trainer& policy, const RunOptions& options) {
  if (options.algorithm == nullptr) {
    return;
  }
  if (options.policy_loss.kl_coef > 0 || options.kl_reward_coef > 0) {
    reference = make_reference(policy);
  }
  if (!options.teacher_folder.empty()) {
    teacher = load_teacher(options.teacher_folder, policy.options().load);
  }
  if (options.algorithm->has_critic) {
    critic = make_critic(policy);
  }
}

}  // namespace inphase
