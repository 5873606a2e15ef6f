#pragma once

#include "rl/deal.h"
#include "rl/stopwatch.h"
#include "rl/trainer.h"

namespace inphase {

Example as_example(const Row& row);
std::vector<Example> as_examples(const std::vector<Row>& rows);

/// Float32 [targets]: the rows' own weights.
Tensor target_factors(const std::vector<Row>& rows);

/// The update of one step of SFT. All ranks make the same calls.
class SupervisedUpdate {
 public:
  /// Takes this replica's part of the step's `count` rows, and sends them to their owners.
  SupervisedUpdate(Trainer& trainer, Held<Row> rows, int64_t count, LossMean mean, double lr);

  // What a custom loss is given, on the first rank only: the step's rows, and their "weights",
  // "current_log_probs" and "entropy".
  std::vector<Row> rows() const;
  PerTarget forward() const;

  /// Takes one update on the cross-entropy, or on the first rank's gradient of a custom loss.
  Metrics update_policy(const std::optional<LossGradient>& custom);

 private:
  Trainer& trainer_;
  double lr_;
  Stopwatch watch_;
  Deal deal_;
  std::vector<Row> rows_;  // those that this rank trains on
  Tensor weights_;
  std::vector<Microbatch> microbatches_;
  int64_t tokens_ = 0;
};

}  // namespace inphase
