#pragma once

#include "train/activation_budget.h"
#include "train/packing.h"
#include "train/reduction.h"

namespace inphase {

/// Each float32 [the numbered targets], on the model's device.
struct Scores {
  Tensor logprobs;  // for a critic, holds the values instead, here and in its loss
  Tensor entropy;
};

/// All-reduces per-target values, where each rank has filled in its own and left the rest zero.
/// With `of_own_share`, the ranks of DP each keep their own.
void gather_scores(const Mesh& mesh, const Tensor& values, bool of_own_share = false);

/// Scores the targets of all examples that this rank passed to `pack` or `pack_own`.
Scores score(const Model& model, const std::vector<Microbatch>& microbatches,
             ops::Distribution distribution);

/// Accumulates the loss's gradient, which is complete once `reduction` has finished. The loss sees
/// the targets' numbers. Returns the fraction of blocks that were recomputed.
double accumulate_gradients(Model& model, const std::vector<Microbatch>& microbatches,
                            ops::Distribution distribution, const TokenLoss& loss,
                            Recompute recompute, GradientReduction& reduction);

}  // namespace inphase
