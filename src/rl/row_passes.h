#pragma once

#include "rl/policy_loss.h"
#include "rl/trainer.h"

// The Trainer's passes over plain rows of ids, as a user's own loop gives them. A tensor here lies
// on the host, with a value for every token of every row but each row's first. Neighbouring rows
// that begin alike compute that beginning once.
namespace inphase {

using Rows = std::vector<Tokens>;

/// Float32: the tokens' log-probabilities.
Tensor forward_rows(Trainer& trainer, const Rows& rows, ops::Distribution distribution);

struct RowResult {
  Tensor logprobs;
  Metrics metrics;  // "train/loss" is the loss
};

/// The loss is the sum of the weights times the negative log-probabilities.
RowResult backward_cross_entropy(Trainer& trainer, const Rows& rows, const Tensor& weights,
                                 ops::Distribution distribution);

/// Of `targets`, it reads the weights, the advantages and any old log-probabilities. A sequence is
/// a row's tokens whose weight is not 0.
RowResult backward_policy_loss(Trainer& trainer, const Rows& rows, const PolicyTargets& targets,
                               const PolicyLossOptions& options, ops::Distribution distribution);

/// For a loss whose gradient with respect to the log-probabilities the caller has worked out.
Metrics backward_from(Trainer& trainer, const Rows& rows, const Tensor& d_logprobs,
                      ops::Distribution distribution);

}  // namespace inphase
