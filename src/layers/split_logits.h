#pragma once

#include "layers/embedding.h"
#include "ops/logits.h"

namespace inphase {

/// Vocabulary-parallel logits. Scoring exchanges only three numbers for each row and rank. The
/// logits are all-gathered only for top-k and top-p, whose cutoffs need them all.
class SplitLogits {
 public:
  SplitLogits(const Embedding& table, Tensor own, ops::Distribution distribution);

  /// [rows, vocabulary] on every rank.
  static Tensor gather(const Embedding& table, const Tensor& own);

  ops::TokenScores score(const Tensor& targets) const;

  /// As `ops::replace_logits_by_gradient`.
  void replace_by_gradient(const Tensor& targets, const ops::TokenScores& scores,
                           const Tensor& d_logprobs, const Tensor& d_entropy) const;

  // Without a filter, for `tokens` [rows, k] that are distinct within a row:

  Tensor logprobs_of(const Tensor& tokens, const ops::TokenScores& scores) const;

  /// After `replace_by_gradient`, adds to the gradient of those tokens' scaled logits.
  void add_to_gradient(const Tensor& tokens, const Tensor& amounts) const;

 private:
  const Embedding& table_;
  Tensor own_;
  Tensor whole_;  // the gathered logits; undefined if per-rank scores are combined instead
  ops::Distribution distribution_;
};

}  // namespace inphase
