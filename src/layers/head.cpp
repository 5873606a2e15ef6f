#include "layers/head.h"

#include "core/autograd.h"
#include "ops/gemm.h"

namespace inphase {
namespace {

// Every piece reads and writes the weight's whole gradient, so the kernels want large ones. The
// reference holds several float32 temporaries of a piece's size, and wants small ones.
constexpr int64_t kKernelPieceLogits = int64_t{1} << 30;
constexpr int64_t kReferencePieceLogits = int64_t{1} << 24;
constexpr int64_t kReferenceBytesPerLogit = 24;

bool runs_on_kernels(const Tensor& weight) {
  return weight.is_cuda() && weight.scalar_type() == at::kBFloat16 && weight.size(0) % 8 == 0;
}

/// Overwrites the logits with the loss's gradient, but for a factor [rows, 1], which it returns.
Tensor differentiate(const Tensor& logits, const Tensor& targets, ops::Distribution distribution,
                     const TokenLoss& loss, int64_t first_target) {
  if (!loss.depends_on_entropy()) {
    const auto [scores, factors] = ops::replace_logits_by_slopes(logits, targets, distribution);
    const Tensor logprobs = as_leaf(scores.logprobs);
    run_backward(loss(logprobs, scores.entropy, first_target));
    return (factors * logprobs.grad()).unsqueeze(1);
  }
  const ops::TokenScores scores = ops::score_tokens(logits, targets, distribution);
  const Tensor logprobs = as_leaf(scores.logprobs);
  const Tensor entropy = as_leaf(scores.entropy);
  run_backward(loss(logprobs, entropy, first_target));
  ops::replace_logits_by_gradient(logits, targets, distribution, scores, logprobs.grad(),
                                  entropy.grad());
  return at::ones_like(scores.logprobs).unsqueeze(1);
}

}  // namespace

Tensor Head::logits(const Tensor& hidden) const {
  return ops::project(hidden, weight_->value(), {}, numerics_);
}

int64_t Head::piece_rows(int64_t rows) const {
  const Tensor& weight = weight_->value();
  const int64_t logits = runs_on_kernels(weight)
                             ? kKernelPieceLogits
                             : kReferencePieceLogits;
  const int64_t pieces = std::max<int64_t>(ceil_div(rows * weight.size(0), logits), 1);
  return round_up(std::max<int64_t>(ceil_div(rows, pieces), 1), 64);
}

int64_t Head::working_bytes(int64_t rows) const {
  const Tensor& weight = weight_->value();
  const int64_t bytes = runs_on_kernels(weight) ? weight.element_size() : kReferenceBytesPerLogit;
  return piece_rows(rows) * weight.size(0) * bytes;
}

Tensor Head::score(const Tensor& hidden, const Tensor& targets,
                   ops::Distribution distribution) const {
  const int64_t step = piece_rows(hidden.size(0));
  Tensors logprobs;
  for (int64_t first = 0; first < hidden.size(0); first += step) {
    const Tensor piece = logits(hidden.slice(0, first, first + step));
    logprobs.push_back(
        ops::score_tokens(piece, targets.slice(0, first, first + step), distribution).logprobs);
  }
  return at::cat(logprobs);
}

Tensor Head::backward(const Tensor& hidden, const Tensor& targets, ops::Distribution distribution,
                      const TokenLoss& loss, int64_t first_target) const {
  const int64_t step = piece_rows(hidden.size(0));
  Tensor d_hidden = at::empty_like(hidden);
  for (int64_t first = 0; first < hidden.size(0); first += step) {
    const auto own = [&](const Tensor& all) { return all.slice(0, first, first + step); };
    const Tensor x = own(hidden.detach());
    const Tensor piece = logits(x);
    const Tensor factors =
        differentiate(piece, own(targets), distribution, loss, first_target + first);

    // The factors go on the narrow side of each product, at first in the result's place.
    Tensor d_x = own(d_hidden);
    if (!weight_->is_frozen()) {
      ops::accumulate_weight_grad(weight_->grad(), piece, at::mul_out(d_x, x, factors));
    }
    at::mul_out(d_x, ops::project_back(piece, weight_->value()), factors);
  }
  return d_hidden;
}

}  // namespace inphase
