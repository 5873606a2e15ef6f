#include "ops/logits.h"

#include "kernels/logits.h"
#include "ops/cuda/views.h"

namespace inphase::ops::cuda {
namespace {

kernels::Logits describe(const Tensor& logits, Distribution distribution, const Tensor& cutoffs) {
  return {output(logits), logits.size(0), narrow_int(logits.size(1)),
          distribution.inverse_temperature(), pointer(cutoffs)};
}

kernels::Scores describe(const Tensor& targets, const TokenScores& scores) {
  return {pointer<int32_t>(targets), pointer(scores.logprobs), pointer(scores.entropy),
          pointer(scores.log_sum_kept), pointer(scores.log_sum_all)};
}

Tensor per_row(const Tensor& logits) {
  return empty(logits, {logits.size(0)}, at::kFloat);
}

Tensor find_cutoffs(const Tensor& logits, Distribution distribution) {
  if (!distribution.is_filtered()) {
    return {};
  }
  Tensor cutoffs = per_row(logits);
  kernels::find_cutoffs(describe(logits, distribution, {}),
                        narrow_int(std::min(distribution.top_k, logits.size(1))),
                        distribution.top_p, pointer(cutoffs), stream());
  return cutoffs;
}

TokenScores start_scores(const Tensor& logits, Distribution distribution) {
  return {per_row(logits), per_row(logits), find_cutoffs(logits, distribution), per_row(logits),
          per_row(logits)};
}

}  // namespace

TokenScores score_tokens(const Tensor& logits, const Tensor& targets, Distribution distribution) {
  TokenScores scores = start_scores(logits, distribution);
  kernels::score_tokens(describe(logits, distribution, scores.cutoffs), describe(targets, scores),
                        stream());
  return scores;
}

LogitGradScales score_and_write_logit_grads(const Tensor& logits, const Tensor& targets,
                                            Distribution distribution) {
  LogitGradScales logit_grads = {start_scores(logits, distribution), per_row(logits)};
  kernels::score_and_write_logit_grads(describe(logits, distribution, logit_grads.scores.cutoffs),
                                       describe(targets, logit_grads.scores),
                                       pointer(logit_grads.factors), stream());
  return logit_grads;
}

void replace_logits_by_gradient(const Tensor& logits, const Tensor& targets,
                                Distribution distribution, const TokenScores& scores,
                                const Tensor& d_logprobs, const Tensor& d_entropy) {
  kernels::replace_logits_by_gradient(describe(logits, distribution, scores.cutoffs),
                                      describe(targets, scores), pointer(d_logprobs),
                                      pointer(d_entropy), stream());
}

SampledTokens sample_tokens(const Tensor& logits, const Tensor& uniforms,
                            Distribution distribution) {
  const Tensor cutoffs = find_cutoffs(logits, distribution);
  const int64_t tiles = ceil_div(logits.size(1), kernels::kSamplingTile);
  const Tensor tile_sums = empty(logits, {logits.size(0), tiles, 2}, at::kFloat);
  SampledTokens sampled = {empty(logits, {logits.size(0)}, at::kInt), per_row(logits)};
  kernels::sample_tokens(
      describe(logits, distribution, cutoffs),
      {distribution.is_greedy() ? nullptr : pointer(uniforms), pointer(tile_sums),
       pointer<int32_t>(sampled.tokens), pointer(sampled.logprobs)},
      stream());
  return sampled;
}

}  // namespace inphase::ops::cuda
