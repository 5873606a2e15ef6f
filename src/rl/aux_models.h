#pragma once

#include "rl/options.h"

namespace inphase {

/// The models beside the policy, under its layout. Each is null unless the options call for it.
struct AuxModels {
  /// The policy must still have its starting weights.
  AuxModels(const Trainer& policy, const RunOptions& options);

  std::unique_ptr<Model> reference;
  std::unique_ptr<Model> teacher;

  /// PPO's value model. It starts as the policy's folder with a value head, and under LoRA trains
  /// an adapter of the same shape as the policy's.
  std::unique_ptr<Trainer> critic;
};

}  // namespace inphase
