#pragma once

#include "layers/embedding.h"
#include "layers/lora.h"
#include "layers/row_adapters.h"
#include "ops/logits.h"
#include "ops/numerics.h"
#include "ops/token_masks.h"

namespace inphase {

/// A step's loss, as a sum over its targets.
class TokenLoss {
 public:
  virtual ~TokenLoss() = default;

  /// The loss of the targets [first, first + logprobs.size(0)), as a differentiable scalar.
  virtual Tensor operator()(const Tensor& logprobs, const Tensor& entropy, int64_t first) const = 0;

  /// The entropy's gradient takes another pass over the logits, so it is there only on request.
  virtual bool depends_on_entropy() const = 0;

  /// A loss over whole sequences is first shown all of a microbatch's log-probabilities, without
  /// gradients. That takes another pass through the head, so it too happens only on request.
  virtual bool needs_preview() const { return false; }
  virtual void preview(const Tensor& /*logprobs*/, int64_t /*first*/) const {}

  /// A loss may have a term in the log-probabilities of other tokens than the targets. These are
  /// int32 [rows, k], distinct within a row, and need a distribution without a filter.
  virtual Tensor other_tokens(int64_t /*first*/, int64_t /*rows*/) const { return {}; }
  virtual Tensor of_other_tokens(const Tensor& /*logprobs*/, int64_t /*first*/) const { return {}; }
};

/// The LM head. Scoring and training process the rows in chunks, so the logits of a whole
/// microbatch are never materialised.
class Head {
 public:
  Head(const LayerContext& context, Embedding table);

  Parameter& weight() const { return table_.weight(); }

  /// The weight, and any adapter's factors.
  Unit unit() const;

  /// Logits over the whole vocabulary, gathered under TP.
  Tensor logits(const Tensor& hidden) const;

  /// Float32 [2, rows]: the log-probability of each row's target, and the row's entropy.
  Tensor score(const Tensor& hidden, const Tensor& targets, ops::Distribution distribution,
               const ops::TokenMasks& masks = {}) const;

  /// Accumulates the weight's gradient, and returns this rank's partial gradient for `hidden`. Each
  /// chunk's logits are computed once and overwritten by their gradient. With `borrows`, the
  /// weight's gradient is left alone.
  Tensor backward(const Tensor& hidden, const Tensor& targets, ops::Distribution distribution,
                  const TokenLoss& loss, int64_t first_target, const ops::TokenMasks& masks = {},
                  bool borrows = false) const;

  /// The peak memory that the logits of `rows` rows take.
  int64_t working_bytes(int64_t rows) const;
  /// `working_bytes` for a head that runs on the CUDA kernels.
  static int64_t kernel_bytes(int64_t rows, int64_t vocabulary);

 private:
  bool runs_on_kernels() const;
  int64_t piece_rows(int64_t rows, ops::Distribution distribution = {}) const;
  const RowAdapters* adapters() const { return site_ ? ActiveAdapters::get().get() : nullptr; }
  bool is_adapted() const { return lora_ || adapters() != nullptr; }

  // `first_row` is where `hidden` begins among the rows of any active adapters.
  Tensor own_logits(const Tensor& hidden, int64_t first_row, const ops::TokenMasks& masks) const;

  /// The gradient of the logits is `values * factors`.
  struct LogitGrads {
    Tensor values;
    Tensor factors;  // [rows, 1]
  };
  LogitGrads differentiate(const Tensor& hidden, const Tensor& targets,
                           ops::Distribution distribution, const TokenLoss& loss,
                           int64_t first_target, int64_t first_row,
                           const ops::TokenMasks& masks) const;

  Embedding table_;
  ops::Numerics numerics_;
  std::optional<Lora> lora_;
  std::optional<size_t> site_;
};

}  // namespace inphase
