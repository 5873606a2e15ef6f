#pragma once

#include "rl/stopwatch.h"
#include "rl/trainer.h"

namespace inphase {

std::vector<Example> as_examples(const std::vector<Row>& rows);

/// Float32 [targets]: the rows' own weights.
Tensor target_factors(const std::vector<Row>& rows);

/// The update of one step of SFT.
class SupervisedUpdate {
 public:
  SupervisedUpdate(Trainer& trainer, const std::vector<Row>& rows, LossMean mean, double lr);

  /// What a custom loss is given: "weights", "current_log_probs" and "entropy".
  PerTarget forward() const;

  /// Takes one update on the cross-entropy, or on a custom loss's gradient if given.
  Metrics update_policy(const std::optional<LossGradient>& custom);

 private:
  Trainer& trainer_;
  double lr_;
  Stopwatch watch_;
  Tensor weights_;
  std::vector<Microbatch> microbatches_;
  int64_t tokens_ = 0;
};

}  // namespace inphase
