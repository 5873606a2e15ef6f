#pragma once

#include "core/types.h"

// From logits [rows, vocabulary] to tokens and their log-probabilities. The sampler and the trainer
// share this file's definition of the distribution, and so agree under any temperature or filter.
namespace inphase::ops {

struct Distribution {
  float temperature = 1.0F;  // 0 takes the likeliest token, and scores it at temperature 1
  float top_p = 1.0F;        // applied after top_k; tokens tied at either edge are all kept
  int64_t top_k = 0;         // 0 keeps all
  bool keeps_target = true;  // else score_tokens gives a filtered-out target minus infinity

  bool is_greedy() const { return temperature == 0.0F; }
  bool is_filtered() const { return !is_greedy() && (top_p < 1.0F || top_k > 0); }
  float inverse_temperature() const { return is_greedy() ? 1.0F : 1.0F / temperature; }

  /// Refuses values outside their range.
  void validate() const;

  bool operator==(const Distribution&) const = default;
};

/// Each float32 [rows].
struct TokenScores {
  Tensor logprobs;  // renormalised over the kept tokens, which include the target
  Tensor entropy;   // over the whole vocabulary

  // For the gradient:
  Tensor cutoffs;       // the least logit that is kept; undefined without a filter
  Tensor log_sum_kept;  // the log-sum-exp of the kept tokens' scaled logits
  Tensor log_sum_all;
};

/// `targets` is int32 [rows].
TokenScores score_tokens(const Tensor& logits, const Tensor& targets, Distribution distribution);

/// Overwrites the logits with their gradient. `d_entropy` may be undefined. Without a filter, the
/// logits may be one vocabulary shard, and a target outside that shard is -1.
void replace_logits_by_gradient(const Tensor& logits, const Tensor& targets,
                                Distribution distribution, const TokenScores& scores,
                                const Tensor& d_logprobs, const Tensor& d_entropy);

struct LogitGradScales {
  TokenScores scores;
  Tensor factors;  // float32 [rows]
};

/// Scores the targets and overwrites the logits, in one pass on a GPU. Each row times its factor is
/// then the gradient of that row's log-probability.
LogitGradScales score_and_write_logit_grads(const Tensor& logits, const Tensor& targets,
                                            Distribution distribution);

struct SampledTokens {
  Tensor tokens;    // int32 [rows]
  Tensor logprobs;  // float32 [rows]
};

/// Inverse-CDF sampling, with one float32 uniform in [0, 1) for each row.
SampledTokens sample_tokens(const Tensor& logits, const Tensor& uniforms,
                            Distribution distribution);

namespace cuda {
LogitGradScales score_and_write_logit_grads(const Tensor& logits, const Tensor& targets,
                                            Distribution distribution);
TokenScores score_tokens(const Tensor& logits, const Tensor& targets, Distribution distribution);
void replace_logits_by_gradient(const Tensor& logits, const Tensor& targets,
                                Distribution distribution, const TokenScores& scores,
                                const Tensor& d_logprobs, const Tensor& d_entropy);
SampledTokens sample_tokens(const Tensor& logits, const Tensor& uniforms,
                            Distribution distribution);
}  // namespace cuda

}  // namespace inphase::ops
