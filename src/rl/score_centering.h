#pragma once

#include "rl/policy_loss.h"

// Score centering (arXiv:2609.20807). When tokens come from q and the policy has moved on to p, the
// score, grad log p, has a mean other than zero, which drags p towards q whatever the rewards are.
// That mean is subtracted at each position. It is summed over q's likeliest tokens, and beyond them
// q is taken to be a multiple of p.
namespace inphase {

/// Each [the numbered targets, k], on the host. Only the rows that this rank's head scores are set.
struct LikeliestTokens {
  /// Under the model's present weights. All ranks must call it.
  static LikeliestTokens of(const Model& model, const std::vector<Microbatch>& microbatches,
                            ops::Distribution distribution, int64_t k);

  Tensor tokens;    // int32
  Tensor logprobs;  // float32, normalised over the whole vocabulary
};

/// A REINFORCE loss, less the mean under q of the score that `correction` has weighted.
class CenteredLoss : public TokenLoss {
 public:
  CenteredLoss(const PolicyLoss& plain, LikeliestTokens sampled, const PolicyTargets& targets,
               const CorrectionOptions& correction, at::Device device, MetricSums& sums);

  Tensor operator()(const Tensor& logprobs, const Tensor& entropy, int64_t first) const override {
    return (*plain_)(logprobs, entropy, first);
  }
  bool depends_on_entropy() const override { return plain_->depends_on_entropy(); }

  Tensor other_tokens(int64_t first, int64_t rows) const override;
  Tensor of_other_tokens(const Tensor& logprobs, int64_t first) const override;

 private:
  const PolicyLoss* plain_;
  LikeliestTokens sampled_;
  CorrectionOptions correction_;
  Tensor weights_;
  Tensor advantages_;
  MetricSums* sums_;
};

}  // namespace inphase
