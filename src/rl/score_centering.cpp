#include "rl/score_centering.h"

#include "core/device.h"
#include "layers/gathered.h"

namespace inphase {
namespace {

constexpr int64_t kLogitsAtOnce = int64_t{1} << 27;
constexpr double kLeastTailMass = 1e-6;  // as in the paper

}  // namespace

LikeliestTokens LikeliestTokens::of(const Model& model, const std::vector<Microbatch>& microbatches,
                                    ops::Distribution distribution, int64_t k) {
  const at::NoGradGuard no_grad;
  const int64_t vocabulary = model.config().vocab_size;
  k = std::min(k, vocabulary);
  const int64_t count = microbatches.empty() ? 0 : microbatches.front().numbered_targets;
  const LikeliestTokens all = {at::empty({count, k}, at::kInt), at::empty({count, k}, at::kFloat)};
  const int64_t step = std::max<int64_t>(kLogitsAtOnce / vocabulary, 1);
  for (const Microbatch& microbatch : microbatches) {
    const Tensor hidden = model.forward(microbatch.batch, nullptr);
    if (!hidden.defined()) {
      continue;
    }
    const Tensor x = microbatch.select_target_rows(hidden);
    const Gathered weights(model.head().unit());
    for (int64_t first = 0; first < x.size(0); first += step) {
      const Tensor logits = model.head().logits(x.slice(0, first, first + step));
      microbatch.target_masks.apply(logits, first);
      const auto [largest, tokens] = logits.topk(k, 1);
      const Tensor log_sums =
          ops::score_tokens(logits, tokens.select(1, 0).to(at::kInt), distribution).log_sum_all;
      const auto own = [&](const Tensor& rows) {
        return rows.narrow(0, microbatch.first_target + first, logits.size(0));
      };
      own(all.tokens).copy_(tokens);
      own(all.logprobs)
          .copy_(largest.to(at::kFloat) * distribution.inverse_temperature() -
                 log_sums.unsqueeze(1));
    }
  }
  return all;
}

CenteredLoss::CenteredLoss(const PolicyLoss& plain, LikeliestTokens sampled,
                           const PolicyTargets& targets, const CorrectionOptions& correction,
                           at::Device device, MetricSums& sums)
    : plain_(&plain),
      sampled_(std::move(sampled)),
      correction_(correction),
      weights_(upload(targets.weights.to(at::kFloat), device)),
      advantages_(upload(targets.advantages.to(at::kFloat), device)),
      sums_(&sums) {}

Tensor CenteredLoss::other_tokens(int64_t first, int64_t rows) const {
  return upload(sampled_.tokens.narrow(0, first, rows), weights_.device());
}

Tensor CenteredLoss::of_other_tokens(const Tensor& logprobs, int64_t first) const {
  const auto part = [&](const Tensor& all) { return all.narrow(0, first, logprobs.size(0)); };
  const auto weigh = [&](const Tensor& gap) { return correct(gap, correction_, nullptr).factors; };
  const Tensor log_p = logprobs.detach();
  const Tensor log_q = upload(part(sampled_.logprobs), weights_.device());
  const Tensor p = log_p.exp();
  const Tensor q = log_q.exp();
  const auto tail = [](const Tensor& head) { return (1 - head.sum(1)).clamp_min(kLeastTailMass); };
  const Tensor tail_ratio = tail(q) / tail(p);

  // Under p the scores sum to zero, so the tail's sum is minus the head's.
  const Tensor tail_factor = (tail_ratio * weigh(-tail_ratio.log())).unsqueeze(1);
  const Tensor mean_score = ((q * weigh(log_p - log_q) - tail_factor * p) * logprobs).sum(1);

  const Tensor weights = part(weights_);
  const Tensor loss = part(advantages_) * mean_score;
  sums_->add("train/sc_correction", mean_score.detach(), weights);
  sums_->add("train/sc_sampler_head_mass", q.sum(1), weights);
  sums_->add("train/sc_train_head_mass", p.sum(1), weights);
  sums_->add("train/pg_loss", loss.detach(), weights);
  return sums_->add("train/loss", loss, weights);
}

}  // namespace inphase
