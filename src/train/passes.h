#pragma once

#include "train/activation_budget.h"
#include "train/packing.h"
#include "train/reduction.h"

namespace inphase {

/// Each float32 [the step's targets], on the model's device.
struct Scores {
  Tensor logprobs;  // for a critic, holds the values instead, here and in its loss
  Tensor entropy;
};

/// All-reduces per-target values, where each rank has filled in its own and left the rest zero.
void gather_scores(const Mesh& mesh, const Tensor& values);

/// Scores the targets of all ranks, and returns them on every rank.
Scores score(const Model& model, const std::vector<Microbatch>& microbatches,
             ops::Distribution distribution);

/// Accumulates the loss's gradient, which is complete once `reduction` has finished. The loss sees
/// global target indices. Returns the fraction of blocks that were recomputed.
double accumulate_gradients(Model& model, const std::vector<Microbatch>& microbatches,
                            ops::Distribution distribution, const TokenLoss& loss,
                            Recompute recompute, GradientReduction& reduction);

}  // namespace inphase
