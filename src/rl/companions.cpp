#include "rl/companions.h"

namespace inphase {
namespace {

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

}  // namespace

Companions::Companions(const Policy& policy, const RunOptions& options) {
  if (options.supervised) {
    return;
  }
  if (options.policy_loss.kl_coef > 0 || options.advantages.rewards_kl()) {
    reference = make_reference(policy, options.load);
  }
  if (!options.teacher_folder.empty()) {
    teacher = load_teacher(options.teacher_folder, options.load);
  }
  if (options.advantages.estimator == AdvantageOptions::Estimator::kCritic) {
    critic = std::make_unique<Critic>(policy, options);
  }
}

}  // namespace inphase
