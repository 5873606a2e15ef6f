#pragma once

#include "rl/losses.h"
#include "train/optimizer.h"
#include "train/passes.h"

namespace inphase {

/// A model that learns, with its optimizer.
class Trainee {
 public:
  Trainee(Model& model, const OptimizerOptions& options, Recompute recompute)
      : model_(model), optimizer_(model.parameters(), options), recompute_(recompute) {}

  Optimizer& optimizer() { return optimizer_; }
  const Optimizer& optimizer() const { return optimizer_; }

  /// One optimizer update. Returns its metrics, with those that the loss has left in `sums`.
  Metrics update(std::vector<Microbatch> microbatches, ops::Distribution distribution,
                 const TokenLoss& loss, const MetricSums& sums, double lr);

 private:
  Model& model_;
  Optimizer optimizer_;
  Recompute recompute_;
};

/// For a model that routes freely.
std::vector<Microbatch> without_replay(std::vector<Microbatch> microbatches);

}  // namespace inphase
