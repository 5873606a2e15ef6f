#pragma once

#include "layers/embedding.h"
#include "ops/logits.h"
#include "ops/numerics.h"

namespace inphase {

/// A step's loss, as a sum over its targets.
class TokenLoss {
 public:
  virtual ~TokenLoss() = default;

  /// The loss of the targets [first, first + logprobs.size(0)), as a differentiable scalar.
  virtual Tensor operator()(const Tensor& logprobs, const Tensor& entropy, int64_t first) const = 0;

  /// The entropy's gradient takes another pass over the logits, so it is there only on request.
  virtual bool depends_on_entropy() const = 0;
};

/// The projection onto the vocabulary. Scoring and training take a bounded number of rows at a
/// time, so the logits of a whole microbatch never exist.
class Head {
 public:
  Head(Embedding table, ops::Numerics numerics) : table_(table), numerics_(numerics) {}

  Parameter& weight() const { return table_.weight(); }

  /// Of the whole vocabulary.
  Tensor logits(const Tensor& hidden) const;

  /// Float32 [2, rows]: the log-probability of each row's target, and the row's entropy.
  Tensor score(const Tensor& hidden, const Tensor& targets, ops::Distribution distribution) const;

  /// Adds the loss's gradient to the weight's, and returns this rank's part of the one for
  /// `hidden`. Each piece's logits are computed once, and turned into their own gradient while
  /// they are at hand. A loss that only borrows the head leaves the weight's gradient alone.
  Tensor backward(const Tensor& hidden, const Tensor& targets, ops::Distribution distribution,
                  const TokenLoss& loss, int64_t first_target, bool borrows = false) const;

  /// The most memory that the logits of so many rows take at once.
  int64_t working_bytes(int64_t rows) const;
  /// The same for any head that runs on a GPU's kernels.
  static int64_t kernel_bytes(int64_t rows, int64_t vocabulary);

 private:
  bool runs_on_kernels() const;
  int64_t piece_rows(int64_t rows, ops::Distribution distribution = {}) const;
  Tensor own_logits(const Tensor& hidden) const;

  /// The loss's gradient for the logits is the product of the two.
  struct LogitGrads {
    Tensor values;
    Tensor factors;  // [rows, 1]
  };
  LogitGrads differentiate(const Tensor& hidden, const Tensor& targets,
                           ops::Distribution distribution, const TokenLoss& loss,
                           int64_t first_target) const;

  Embedding table_;
  ops::Numerics numerics_;
};

}  // namespace inphase
