#include "rl/aux_models.h"

namespace inphase {
namespace {

constexpr const char* kCriticFiles = "critic";
constexpr const char* kReferenceFiles = "reference-weights";
constexpr const char* kReferenceMark = "reference.json";

/// The model as it is now, without any adapter. Weights that will not change are not copied. One
/// that `follows` the policy gets an adapter of zeros, for its updates to fill.
std::unique_ptr<Model> make_reference(const Trainer& policy, bool follows) {
  LoadOptions options = policy.options().load;
  options.lora = follows ? policy.model().lora() : LoraOptions();
  std::unique_ptr<Model> reference = policy.source().declare(options);
  auto next = reference->parameters().begin();
  for (const Parameter& source : policy.model().parameters()) {
    if (!source.spec().of_adapter) {
      (next++)->take_values(source);
    } else if (follows) {
      next->allocate(/*trainable=*/false);
      (next++)->publish();
    }
  }
  policy.source().open_tables(*reference);
  return reference;
}

/// Frozen matrices are shared with the policy, and so left out.
std::vector<SavedTensor> own_tensors(Model& reference) {
  std::vector<SavedTensor> tensors;
  for (const SectionRef& ref : sections_of(reference.parameters())) {
    if (!ref.parameter->is_frozen() || !ref.parameter->spec().is_matrix()) {
      tensors.push_back({ref.section().name, ref, ref.parameter->owned()});
    }
  }
  return tensors;
}

/// The model as it is now. It shares the frozen weights.
std::unique_ptr<Model> copy_with_adapter(const Trainer& policy) {
  LoadOptions options = policy.options().load;
  options.lora = policy.model().lora();
  std::unique_ptr<Model> copy = policy.source().declare(options);
  auto next = copy->parameters().begin();
  for (const Parameter& source : policy.model().parameters()) {
    (next++)->take_values(source);
  }
  policy.source().open_tables(*copy);
  return copy;
}

std::unique_ptr<Model> load_teacher(const Path& folder, const LoadOptions& policy) {
  try {
    return ModelFolder(folder).load(teacher_load_options(policy));
  } catch (const InputError& error) {
    refuse("--teacher: ", error.what());
  }
}

std::unique_ptr<Trainer> make_critic(const Trainer& policy) {
  TrainerOptions options = policy.options();
  options.load.lora = policy.model().lora();
  options.load = critic_load_options(options.load);
  return std::make_unique<Trainer>(std::move(options));
}

}  // namespace

LoadOptions critic_load_options(LoadOptions policy) {
  policy.adapter.clear();
  std::erase(policy.lora.targets, kHeadModule);
  policy.tuning = {.widens = policy.tuning.widens, .vision = policy.tuning.vision_beside()};
  policy.output = Output::kValues;
  return policy;
}

LoadOptions teacher_load_options(const LoadOptions& policy) {
  return {.device = policy.device,
          .dtype = policy.dtype,
          .trainable = false,
          .numerics = policy.numerics,
          .mesh = policy.mesh,
          .tuning = {.widens = policy.tuning.widens, .vision = policy.tuning.vision_beside()}};
}

std::unique_ptr<Model> load_reference(const Path& folder, const LoadOptions& policy) {
  LoadOptions options = teacher_load_options(policy);
  options.tuning.quantisation = policy.tuning.quantisation;
  options.tuning.quantise_only_experts = policy.tuning.quantise_only_experts;
  return ModelFolder(folder).load(options);
}

AuxModels::AuxModels(const Trainer& policy, const RunOptions& options) {
  if (options.preferences && options.preferences->has_reference() &&
      policy.model().lora().rank > 0 && !options.is_set("reference")) {
    reference = copy_with_adapter(policy);
  }
  if (options.algorithm == nullptr) {
    return;
  }
  if (options.policy_loss.kl_coef > 0 || options.kl_reward_coef > 0) {
    const bool follows = options.integer("ref_update_every") > 0;
    LoadOptions load = policy.options().load;
    load.tuning.widens |= follows;
    reference = options.is_set("reference") ? load_reference(options.text("reference"), load)
                                            : make_reference(policy, follows);
    parked_reference = {*reference, policy.model(), policy.options().optimizer.on_host.reference};
  }
  if (!options.teacher_folder.empty()) {
    teacher = load_teacher(options.teacher_folder, policy.options().load);
  }
  if (options.algorithm->has_critic) {
    critic = make_critic(policy);
  }
}

void AuxModels::update_reference(const Trainer& policy) {
  if (!reference) {
    return;
  }
  const auto visit = parked_reference.visit();
  visit.await();
  auto next = reference->parameters().begin();
  for (const Parameter& source : policy.model().parameters()) {
    (next++)->take_values(source);
  }
  visit.keep_changes();
  reference_has_moved = true;
}

void AuxModels::save(CheckpointWriter& writer) const {
  if (critic) {
    critic->save_beside(writer, kCriticFiles);
  }
  if (reference_has_moved) {
    const auto visit = parked_reference.visit();
    visit.await();
    writer.queue_shards(kReferenceFiles, own_tensors(*reference), /*as_masters=*/false);
    if (writer.rank == 0) {
      writer.write_json(kReferenceMark, Json::object());
    }
  }
}

void AuxModels::load(const Checkpoint& checkpoint) {
  if (critic) {
    critic->load_beside(checkpoint, kCriticFiles);
  }
  if (!reference || !std::filesystem::exists(checkpoint.folder() / kReferenceMark)) {
    return;
  }
  const auto visit = parked_reference.visit();
  visit.await();
  reference->mesh().together([&] {
    StoredShards(checkpoint.folder(), kReferenceFiles, checkpoint.state().ranks)
        .fill(own_tensors(*reference));
  });
  reference->parameters().publish();
  visit.keep_changes();
  reference_has_moved = true;
}

}  // namespace inphase
