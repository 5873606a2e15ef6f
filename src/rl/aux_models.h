#pragma once

#include "rl/options.h"

namespace inphase {

/// The auxiliary models, which use the policy's parallel layout. Each is null unless needed.
struct AuxModels {
  /// The policy must still have its starting weights.
  AuxModels(const Trainer& policy, const RunOptions& options);

  std::unique_ptr<Model> reference;
  std::unique_ptr<Model> teacher;

  /// PPO's value model: the policy's base weights plus a value head. Under LoRA it trains an
  /// adapter of the same shape as the policy's.
  std::unique_ptr<Trainer> critic;
};

}  // namespace inphase
