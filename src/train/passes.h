#pragma once

#include "train/activation_budget.h"
#include "train/packing.h"
#include "train/reduction.h"

namespace inphase {

/// Each float32 [the step's targets], on the model's device.
struct Scores {
  Tensor logprobs;  // a critic's values take their place, here and in its loss
  Tensor entropy;
};

/// Completes values for all targets, of which each rank has filled in its own and left zeros.
void gather_scores(const Mesh& mesh, const Tensor& values);

/// Of all ranks' targets, on every rank.
Scores score(const Model& model, const std::vector<Microbatch>& microbatches,
             ops::Distribution distribution);

/// Adds the loss's gradient to the parameters'. It is whole once `reduction` has finished. The loss
/// sees targets numbered over all ranks' microbatches. Returns the share of recomputed blocks.
double accumulate_gradients(Model& model, const std::vector<Microbatch>& microbatches,
                            ops::Distribution distribution, const TokenLoss& loss,
                            Recompute recompute, GradientReduction& reduction);

}  // namespace inphase
