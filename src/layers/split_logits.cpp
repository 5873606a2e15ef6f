#include "layers/split_logits.h"

namespace inphase {
namespace {

RankGroup group_of(const Embedding& table) {
  return table.weight().mesh().tp.named("tp_logits");
}

}  // namespace

SplitLogits::SplitLogits(const Embedding& table, Tensor own, ops::Distribution distribution)
    : table_(table), own_(std::move(own)), distribution_(distribution) {
  if (own_.size(1) == table.vocabulary() || distribution.is_filtered()) {
    whole_ = gather(table, own_);
  }
}

Tensor SplitLogits::gather(const Embedding& table, const Tensor& own) {
  if (own.size(1) == table.vocabulary()) {
    return own;
  }
  const Tensor padded = at::constant_pad_nd(own, {0, table.tokens_per_rank() - own.size(1)});
  const Tensor by_rank = group_of(table).all_gather(padded.unsqueeze(0));
  return by_rank.transpose(0, 1).flatten(1).narrow(1, 0, table.vocabulary()).contiguous();
}

ops::TokenScores SplitLogits::score(const Tensor& targets) const {
  if (whole_.defined()) {
    return ops::score_tokens(whole_, targets, distribution_);
  }
  const Tensor rows = table_.own_rows(targets);
  const ops::TokenScores own = ops::score_tokens(own_, rows.clamp_min(0), distribution_);
  const Tensor logprobs = own.logprobs.masked_fill(rows < 0, -INFINITY);
  const Tensor parts = at::stack({logprobs, own.entropy, own.log_sum_all}).unsqueeze(0);
  const Tensors by_rank = group_of(table_).all_gather(parts).unbind(1);

  // A token's probability is its shard's total probability, times its own within the shard.
  const Tensor log_sum = by_rank[2].logsumexp(0);
  const Tensor log_shares = by_rank[2].log_softmax(0);
  return {.logprobs = (by_rank[0] + log_shares).amax(0),
          .entropy = (log_shares.exp() * (by_rank[1] - log_shares)).sum(0),
          .log_sum_kept = log_sum,
          .log_sum_all = log_sum};
}

void SplitLogits::replace_by_gradient(const Tensor& targets, const ops::TokenScores& scores,
                                      const Tensor& d_logprobs, const Tensor& d_entropy) const {
  if (!whole_.defined()) {
    ops::replace_logits_by_gradient(own_, table_.own_rows(targets), distribution_, scores,
                                    d_logprobs, d_entropy);
    return;
  }
  ops::replace_logits_by_gradient(whole_, targets, distribution_, scores, d_logprobs, d_entropy);
  if (!whole_.is_same(own_)) {
    own_.copy_(whole_.narrow(1, table_.own_tokens().begin, own_.size(1)));
  }
}

Tensor SplitLogits::logprobs_of(const Tensor& tokens, const ops::TokenScores& scores) const {
  const Tensor columns = table_.own_rows(tokens).to(at::kLong);
  const Tensor logits =
      own_.gather(1, columns.clamp_min(0)).to(at::kFloat).masked_fill_(columns < 0, 0);
  if (!whole_.defined()) {
    group_of(table_).all_reduce(logits);
  }
  return logits * distribution_.inverse_temperature() - scores.log_sum_all.unsqueeze(1);
}

void SplitLogits::add_to_gradient(const Tensor& tokens, const Tensor& amounts) const {
  const Tensor columns = table_.own_rows(tokens).to(at::kLong);
  const Tensor own = (amounts * distribution_.inverse_temperature()).masked_fill_(columns < 0, 0);
  own_.scatter_add_(1, columns.clamp_min(0), own.to(own_.scalar_type()));
}

}  // namespace inphase
