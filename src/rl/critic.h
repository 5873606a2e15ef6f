#pragma once

#include "rl/options.h"
#include "rl/policy.h"
#include "rl/trainee.h"

namespace inphase {

/// PPO's second model. It starts as the policy's folder with a value head, and under LoRA trains an
/// adapter of the same shape as the policy's.
class Critic {
 public:
  Critic(const Policy& policy, const RunOptions& options);

  /// Float32 [targets]: the value of the state that each is sampled in.
  Tensor values(const std::vector<Microbatch>& microbatches) const;

  /// The targets are on the host.
  Metrics update(const std::vector<Microbatch>& microbatches, const ValueLoss::Targets& targets,
                 int64_t steps_done);

  Optimizer& optimizer() { return trainee_.optimizer(); }

  /// Every rank adds its files to a checkpoint.
  void save(CheckpointWriter& writer) const;

  /// `publish` must follow, once all ranks have succeeded.
  void restore(const Checkpoint& checkpoint);
  void publish() { model_->parameters().publish(); }

 private:
  std::vector<SavedTensor> masters() const;

  const RunOptions& options_;
  std::unique_ptr<Model> model_;
  Trainee trainee_;
};

}  // namespace inphase
