#include "ops/cpu/ops.h"
#include "ops/cpu/views.h"

namespace inphase::ops::cpu {
namespace {

/// Float32 logits, with the cutoffs of their distribution.
struct Filtered {
  Tensor logits;
  Distribution distribution;
  Tensor cutoffs;

  Logits describe() const {
    return {view(logits), logits.size(1), distribution.inverse_temperature(), pointer(cutoffs)};
  }

  ScoreTokens describe(const Tensor& targets, const TokenScores& scores) const {
    return {describe(),
            pointer<int32_t>(targets),
            pointer(scores.logprobs),
            pointer(scores.entropy),
            pointer(scores.log_sum_kept),
            pointer(scores.log_sum_all)};
  }

  template <typename Job>
  void run(const Job& job) const {
    launch(job, logits.size(0), logits.numel());
  }
};

Filtered filter(const Tensor& logits, Distribution distribution) {
  Filtered filtered = {as_floats(logits), distribution};
  if (distribution.is_filtered()) {
    filtered.cutoffs = empty_floats({logits.size(0)});
    filtered.run(FindCutoffs{filtered.describe(), distribution.top_k, distribution.top_p});
  }
  return filtered;
}

TokenScores score(const Filtered& filtered, const Tensor& targets) {
  const auto per_row = [&] { return empty_floats({filtered.logits.size(0)}); };
  TokenScores scores = {.logprobs = per_row(),
                        .entropy = per_row(),
                        .cutoffs = filtered.cutoffs,
                        .log_sum_kept = per_row(),
                        .log_sum_all = per_row()};
  filtered.run(filtered.describe(targets, scores));
  return scores;
}

}  // namespace

TokenScores score_tokens(const Tensor& logits, const Tensor& targets, Distribution distribution) {
  return score(filter(logits, distribution), targets.contiguous());
}

void replace_logits_by_gradient(const Tensor& logits, const Tensor& targets,
                                Distribution distribution, const TokenScores& scores,
                                const Tensor& d_logprobs, const Tensor& d_entropy) {
  const Filtered filtered = {as_floats(logits), distribution, scores.cutoffs};
  const Tensor dense_targets = targets.contiguous();
  const Tensor logprob_pulls = as_floats(d_logprobs);
  const Tensor entropy_pulls = as_floats(d_entropy);
  filtered.run(ScoreTokensBackward{filtered.describe(dense_targets, scores), pointer(logprob_pulls),
                                   pointer(entropy_pulls)});
  logits.copy_(filtered.logits);
}

SampledTokens sample_tokens(const Tensor& logits, const Tensor& uniforms,
                            Distribution distribution) {
  const Filtered filtered = filter(logits, distribution);
  const Tensor draws = distribution.is_greedy() ? Tensor() : as_floats(uniforms);
  const Tensor tokens = at::empty({logits.size(0)}, at::kInt);
  filtered.run(PickTokens{filtered.describe(), pointer(draws), pointer<int32_t>(tokens)});
  return {tokens, score(filtered, tokens).logprobs};
}

}  // namespace inphase::ops::cpu
