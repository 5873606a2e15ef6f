#pragma once

#include "rl/critic.h"

namespace inphase {

/// The models beside the policy, under its layout. Each is null unless the options call for it.
struct Companions {
  /// The policy must still have its starting weights.
  Companions(const Policy& policy, const RunOptions& options);

  std::unique_ptr<Model> reference;
  std::unique_ptr<Model> teacher;
  std::unique_ptr<Critic> critic;
};

}  // namespace inphase
