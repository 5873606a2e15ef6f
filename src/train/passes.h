#pragma once

#include "train/activation_budget.h"
#include "train/packing.h"

namespace inphase {

/// Each float32 [the step's targets], on the model's device.
struct Scores {
  Tensor logprobs;  // a critic's values take their place, here and in its loss
  Tensor entropy;
};

/// Of all ranks' targets, on every rank.
Scores score(const Model& model, const std::vector<Microbatch>& microbatches,
             ops::Distribution distribution);

/// Leaves the gradient of the loss, over all ranks' microbatches, in each parameter's `owned_grad`.
/// The loss sees step-wide target numbers. Returns the share of blocks that were recomputed.
double accumulate_gradients(Model& model, const std::vector<Microbatch>& microbatches,
                            ops::Distribution distribution, const TokenLoss& loss,
                            Recompute recompute);

}  // namespace inphase
