#pragma once

#include "train/packing.h"

namespace inphase {

/// Float32 [targets]: the log-probability of every target, on the model's device.
Tensor score(const Model& model, const std::vector<Microbatch>& microbatches,
             ops::Distribution distribution);

/// Which blocks drop their activations and compute them again in the backward pass. The gradient is
/// the same either way.
enum class Recompute { kNone, kAll, kWhenMemoryIsShort };

/// "none", "all" or "auto".
Recompute parse_recompute(const std::string& name);

/// Adds the gradient of the loss to every parameter's. The loss sees step-wide target numbers.
/// Returns the share of blocks that were recomputed.
double accumulate_gradients(Model& model, const std::vector<Microbatch>& microbatches,
                            ops::Distribution distribution, const TokenLoss& loss,
                            Recompute recompute);

}  // namespace inphase
