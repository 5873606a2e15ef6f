#pragma once

#include "train/activation_budget.h"
#include "train/packing.h"

namespace inphase {

/// Float32 [the step's targets], on the model's device: the log-probabilities of those that this
/// rank's loss will see, and zeros for the others.
Tensor score(const Model& model, const std::vector<Microbatch>& microbatches,
             ops::Distribution distribution);

/// The same with every target's, on every rank.
Tensor score_everywhere(const Model& model, const std::vector<Microbatch>& microbatches,
                        ops::Distribution distribution);

/// Leaves the gradient of the loss, over all ranks' microbatches, in each parameter's `owned_grad`.
/// The loss sees step-wide target numbers. Returns the share of blocks that were recomputed.
double accumulate_gradients(Model& model, const std::vector<Microbatch>& microbatches,
                            ops::Distribution distribution, const TokenLoss& loss,
                            Recompute recompute);

}  // namespace inphase
