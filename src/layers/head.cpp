#include "layers/head.h"

#include "core/autograd.h"
#include "layers/split_logits.h"
#include "ops/fused_gemms.h"
#include "ops/gemm.h"

namespace inphase {
namespace {

// Every chunk reads and writes the weight's whole gradient, so the kernels prefer large chunks. The
// reference path holds several float32 temporaries of a chunk's size, so it uses small ones.
constexpr int64_t kKernelPieceLogits = int64_t{1} << 30;
constexpr int64_t kReferencePieceLogits = int64_t{1} << 24;
constexpr int64_t kReferenceBytesPerLogit = 24;

int64_t rows_of_piece(int64_t rows, int64_t vocabulary, int64_t most_logits) {
  const int64_t pieces = std::max<int64_t>(ceil_div(rows * vocabulary, most_logits), 1);
  return round_up(std::max<int64_t>(ceil_div(rows, pieces), 1), 64);
}

/// A tied head's weight has the embedding's name, but its adapter does not.
ParameterSpec named_as_head(ParameterSpec weight) {
  weight.sections.front().name = c10::str(kHeadModule, ".weight");
  return weight;
}

}  // namespace

Head::Head(const LayerContext& context, Embedding table)
    : table_(table),
      numerics_(context.numerics),
      lora_(Lora::declare(context, named_as_head(table.weight().spec()))),
      site_(context.add_adapter_site(table.weight().spec())) {}

Unit Head::unit() const {
  Unit unit = lora_ ? lora_->parameters() : Unit();
  unit.push_back(&weight());
  return unit;
}

bool Head::runs_on_kernels() const {
  const at::TensorOptions options = weight().options();
  return options.device().is_cuda() && options.dtype() == at::kBFloat16 &&
         table_.vocabulary() % 8 == 0;
}

Tensor Head::own_logits(const Tensor& hidden, int64_t first_row,
                        const ops::TokenMasks& masks) const {
  Tensor logits = ops::project(hidden, weight().value(), {}, numerics_);
  if (lora_) {
    logits = lora_->expand(lora_->reduce(hidden), logits);
  } else if (adapters() != nullptr) {
    logits = adapters()->add_to(logits, site_.value_or(0), hidden, first_row);
  }
  masks.apply(logits, first_row, table_.own_tokens().begin);
  return logits;
}

Tensor Head::logits(const Tensor& hidden) const {
  return SplitLogits::gather(table_, own_logits(hidden, 0, {}));
}

int64_t Head::piece_rows(int64_t rows, ops::Distribution distribution) const {
  const int64_t logits = runs_on_kernels() ? kKernelPieceLogits : kReferencePieceLogits;
  // Top-k and top-p all-gather the sharded logits, which makes several copies of them.
  const int64_t copies = distribution.is_filtered() && weight().mesh().tp.size() > 1 ? 4 : 1;
  // An adapter adds to them out of place.
  return rows_of_piece(rows, table_.vocabulary(),
                       logits / std::max<int64_t>(is_adapted() ? 2 : 1, copies));
}

int64_t Head::kernel_bytes(int64_t rows, int64_t vocabulary) {
  const int64_t logits = rows_of_piece(rows, vocabulary, kKernelPieceLogits) * vocabulary * 2;
  return logits + logits / 32;  // with the partial sums of a fused GEMM
}

int64_t Head::working_bytes(int64_t rows) const {
  return runs_on_kernels() ? kernel_bytes(rows, table_.vocabulary())
                           : piece_rows(rows) * table_.vocabulary() * kReferenceBytesPerLogit;
}

Tensor Head::score(const Tensor& hidden, const Tensor& targets, ops::Distribution distribution,
                   const ops::TokenMasks& masks) const {
  const int64_t step = piece_rows(hidden.size(0), distribution);
  Tensor result = at::empty({2, hidden.size(0)}, hidden.options().dtype(at::kFloat));
  for (int64_t first = 0; first < hidden.size(0); first += step) {
    const auto own = [&](const Tensor& all) { return all.slice(0, first, first + step); };
    const SplitLogits piece(table_, own_logits(own(hidden), first, masks), distribution);
    const ops::TokenScores scores = piece.score(own(targets));
    own(result[0]).copy_(scores.logprobs);
    own(result[1]).copy_(scores.entropy);
  }
  return result;
}

Head::LogitGrads Head::differentiate(const Tensor& hidden, const Tensor& targets,
                                     ops::Distribution distribution, const TokenLoss& loss,
                                     int64_t first_target, int64_t first_row,
                                     const ops::TokenMasks& masks) const {
  const Tensor others = loss.other_tokens(first_target, hidden.size(0));
  if (!loss.depends_on_entropy() && !others.defined() && !is_adapted() &&
      weight().value().size(0) == table_.vocabulary() && !masks.defined()) {
    const auto [values, logit_grads] =
        ops::project_to_logit_grads(hidden, weight().value(), targets, distribution, numerics_);
    const Tensor logprobs = as_leaf(logit_grads.scores.logprobs);
    run_backward(loss(logprobs, logit_grads.scores.entropy, first_target));
    return {values, (logit_grads.factors * logprobs.grad()).unsqueeze(1)};
  }
  const Tensor logits = own_logits(hidden, first_row, masks);
  const SplitLogits piece(table_, logits, distribution);
  const ops::TokenScores scores = piece.score(targets);
  const Tensor logprobs = as_leaf(scores.logprobs);
  const Tensor entropy = as_leaf(scores.entropy);
  run_backward(loss(logprobs, entropy, first_target));
  if (others.defined()) {
    const Tensor of_others = as_leaf(piece.logprobs_of(others, scores));
    run_backward(loss.of_other_tokens(of_others, first_target));
    // The kernel takes a row's whole gradient for its target's, and the rest is then moved.
    const Tensor moved = of_others.grad().sum(1);
    piece.replace_by_gradient(targets, scores, logprobs.grad() + moved, entropy.grad());
    piece.add_to_gradient(targets.unsqueeze(1), -moved.unsqueeze(1));
    piece.add_to_gradient(others, of_others.grad());
  } else {
    piece.replace_by_gradient(targets, scores, logprobs.grad(), entropy.grad());
  }
  return {logits, at::ones_like(scores.logprobs).unsqueeze(1)};
}

Tensor Head::backward(const Tensor& hidden, const Tensor& targets, ops::Distribution distribution,
                      const TokenLoss& loss, int64_t first_target, const ops::TokenMasks& masks,
                      bool borrows) const {
  const int64_t step = piece_rows(hidden.size(0), distribution);
  Tensor d_hidden = at::empty_like(hidden);
  for (int64_t first = 0; first < hidden.size(0); first += step) {
    const auto own = [&](const Tensor& all) { return all.slice(0, first, first + step); };
    const Tensor x = own(hidden.detach());
    const LogitGrads grads =
        differentiate(x, own(targets), distribution, loss, first_target + first, first, masks);
    const Tensor& piece = grads.values;

    // Apply the row factors at the hidden width, not the vocabulary's. `d_x` is scratch at first.
    Tensor d_x = own(d_hidden);
    const auto input_grad = [&] { return ops::project_back(piece, weight().value()); };
    const Tensor unscaled =
        weight().is_frozen() || borrows
            ? input_grad()
            : ops::with_weight_grad(weight().grad(), piece, at::mul_out(d_x, x, grads.factors),
                                    input_grad);
    at::mul_out(d_x, unscaled, grads.factors);
    // With an adapter, the factors are all 1.
    if (lora_) {
      d_x.copy_(lora_->backward(x, lora_->reduce(x), piece, d_x));
    } else if (adapters() != nullptr) {
      d_x.copy_(adapters()->backward(d_x, site_.value_or(0), x, piece, first));
    }
  }
  return d_hidden;
}

}  // namespace inphase
