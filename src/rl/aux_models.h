#pragma once

#include "rl/options.h"

namespace inphase {

/// How the critic and the teacher are loaded, given how the policy is.
LoadOptions critic_load_options(LoadOptions policy);
LoadOptions teacher_load_options(const LoadOptions& policy);

/// It rounds as the policy does, so that equal weights have no KL.
std::unique_ptr<Model> load_reference(const Path& folder, const LoadOptions& policy);

/// The auxiliary models, which use the policy's parallel layout. Each is null unless needed.
struct AuxModels {
  /// The policy must still have its starting weights.
  AuxModels(const Trainer& policy, const RunOptions& options);

  /// Gives any reference the policy's present weights, with its adapter.
  void update_reference(const Trainer& policy);

  /// The critic, and a reference that is no longer the starting model, are part of a checkpoint.
  void save(CheckpointWriter& writer) const;
  void load(const Checkpoint& checkpoint);

  std::unique_ptr<Model> reference;
  ParkedWeights parked_reference;  // must visit while the reference is used
  bool reference_has_moved = false;
  std::unique_ptr<Model> teacher;

  /// PPO's value model: the policy's base weights plus a value head. Under LoRA it trains an
  /// adapter of the same shape as the policy's.
  std::unique_ptr<Trainer> critic;
};

}  // namespace inphase
