#pragma once

#include "rl/policy_loss.h"
#include "rl/trainer.h"

// The Trainer's passes over plain rows of token ids, for custom training loops. Tensors are on the
// host, with a value for every token but each row's first. Adjacent rows compute a shared prefix
// once.
namespace inphase {

using Rows = std::vector<Row>;  // only their tokens and images are read

/// Float32: the tokens' log-probabilities.
Tensor forward_rows(Trainer& trainer, const Rows& rows, ops::Distribution distribution);

struct RowResult {
  Tensor logprobs;
  Metrics metrics;  // "train/loss" is the loss
};

/// The loss is the sum of the weights times the negative log-probabilities.
RowResult backward_cross_entropy(Trainer& trainer, const Rows& rows, const Tensor& weights,
                                 ops::Distribution distribution);

/// Reads the weights, advantages and any old log-probabilities from `targets`. A row's sequence is
/// its tokens with nonzero weight.
RowResult backward_policy_loss(Trainer& trainer, const Rows& rows, const PolicyTargets& targets,
                               const PolicyLossOptions& options, ops::Distribution distribution);

/// For a loss whose gradient with respect to the log-probabilities the caller has worked out.
Metrics backward_from(Trainer& trainer, const Rows& rows, const Tensor& d_logprobs,
                      ops::Distribution distribution);

}  // namespace inphase
