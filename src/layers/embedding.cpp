#include "layers/embedding.h"

#include "layers/gathered.h"
#include "ops/rows.h"
#include "parallel/collectives.h"

namespace inphase {
namespace {

/// Each rank's vocabulary size: a multiple of 8 for the kernels, unless a rank would get none.
int64_t split_vocabulary(int64_t vocabulary, int64_t ranks) {
  for (const int64_t multiple : {8, 1}) {
    const int64_t share = round_up(ceil_div(vocabulary, ranks), multiple);
    if (share * (ranks - 1) < vocabulary) {
      return share;
    }
  }
  refuse("--tp ", ranks, " is too many for the model's vocabulary of ", vocabulary);
}

}  // namespace

Embedding::Embedding(const LayerContext& context, const std::string& name, int64_t vocabulary,
                     bool on_both_ends, std::optional<int64_t> pad_id)
    : tokens_per_rank_(split_vocabulary(vocabulary, context.mesh.tp.size())), pad_id_(pad_id) {
  const Range share = {context.mesh.tp.rank() * tokens_per_rank_, tokens_per_rank_};
  const Range own = share.meet({0, vocabulary});
  const Section section = {
      .name = name, .shape = {vocabulary, context.hidden_width}, .split = {.ranges = {own}}};
  weight_ = &context.parameters.add({.shape = {own.size, context.hidden_width},
                                     .sections = {section},
                                     .on_both_ends = on_both_ends,
                                     .of_vocabulary = true});
}

Tensor Embedding::own_rows(const Tensor& tokens) const {
  const Range own = own_tokens();
  if (own.size == vocabulary()) {
    return tokens;
  }
  return (tokens - own.begin).masked_fill_((tokens < own.begin) | (tokens >= own.end()), -1);
}

Tensor Embedding::embed(const Tensor& tokens) const {
  const at::NoGradGuard no_grad;
  const Gathered gathered({weight_});
  if (own_tokens().size == vocabulary()) {
    return ops::read_rows(weight_->value(), tokens);
  }
  const Tensor rows = own_rows(tokens);
  const Tensor found = weight_->value().index_select(0, rows.clamp_min(0));
  return leave_branch(weight_->mesh(), found.masked_fill_((rows < 0).unsqueeze(1), 0));
}

void Embedding::accumulate_embedding_grad(const Tensor& tokens, const Tensor& d_stream) const {
  if (!weight_->is_frozen()) {
    const Tensor learning = pad_id_ ? tokens.masked_fill(tokens == *pad_id_, -1) : tokens;
    ops::add_rows(weight_->grad(), ops::RowMap(own_rows(learning)),
                  leave_branch_backward(weight_->mesh(), d_stream, tokens.size(0)));
  }
}

}  // namespace inphase
