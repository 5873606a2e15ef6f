#include "rl/policy_loss.h"

#include "core/autograd.h"
#include "core/device.h"

namespace inphase {
namespace {

PolicyTerm policy_term(const Tensor& log_ratios, const Tensor& logprobs, const Tensor& advantages,
                       const PolicyLossOptions& options) {
  if (options.reinforces) {
    return {-advantages * logprobs, at::zeros_like(advantages)};
  }
  return options.algorithm->policy_term(bounded_exp(log_ratios), logprobs, advantages,
                                        options.clipping);
}

Tensor times(const Tensor& values, const Tensor& factors) {
  return factors.defined() ? values * factors : values;
}

}  // namespace

PolicyLossOptions PolicyLossOptions::read(const Options& options) {
  return {
      .algorithm = &find_algorithm(options.text("algorithm")),
      .reinforces = options.text("pg_loss_type") == "reinforce",
      .centering_top_k =
          options.flag("score_centering") ? options.integer("score_centering_top_k") : 0,
      .clipping = {options.number("eps_clip"), options.number("eps_clip_high"),
                   options.get_if_set<double>("eps_clip_c")},
      .kl_coef = options.number("kl_loss_coef"),
      .kl_estimator =
          options.choose<KlEstimator>("kl_loss_type", {{"k1", KlEstimator::kK1},
                                                       {"k2", KlEstimator::kK2},
                                                       {"k3", KlEstimator::kK3},
                                                       {"low_var_kl", KlEstimator::kLowVariance}}),
      .unbiased_kl = options.flag("unbiased_kl"),
      .entropy_coef = options.number("entropy_coef"),
      .old_is_sampled = options.flag("use_rollout_logprobs"),
      .correction = CorrectionOptions::read(options),
      .opsm_delta = options.get_if_set<double>("opsm_delta"),
  };
}

PolicyLoss::PolicyLoss(const PolicyTargets& targets, const Sequences& sequences,
                       const PolicyLossOptions& options, at::Device device, MetricSums& sums)
    : options_(options), sums_(&sums) {
  const auto send = [&](const Tensor& values) {
    return values.defined() ? upload(values.detach().to(at::kFloat), device) : Tensor();
  };
  targets_ = {.weights = send(targets.weights),
              .advantages = send(targets.advantages),
              .sampled_logprobs = send(targets.sampled_logprobs),
              .old_logprobs = send(targets.old_logprobs),
              .reference_logprobs = send(targets.reference_logprobs)};
  Correction correction;
  if (options.corrects_beforehand()) {
    correction =
        correct(targets.old_logprobs - targets.sampled_logprobs, options.correction, &sequences);
    correction_ = correction.map(send);
  }
  if (!options.looks_at_sequences()) {
    return;
  }

  const at::AutoGradMode grad_mode(true);
  const Tensor gaps =
      as_leaf(targets.current_logprobs.defined() ? targets.current_logprobs - targets.old_logprobs
                                                 : at::zeros_like(targets.advantages));
  const Tensor log_ratios = sequences.spread(sequences.mean(gaps));
  Tensor opsm_kept;
  if (options.opsm_delta) {
    opsm_kept = (targets.advantages >= 0) | (-log_ratios <= *options.opsm_delta);
    opsm_kept_ = send(opsm_kept);
  }
  if (options.algorithm->has_sequence_ratio) {
    const Tensor loss = policy_term(log_ratios, {}, targets.advantages, options).loss;
    const Tensor weights = times(targets.weights, correction.kept);
    run_backward((times(times(loss, correction.factors), opsm_kept) * weights).sum());
    sequence_log_ratios_ = send(log_ratios);
    sequence_grads_ = send(gaps.grad());
  }
}

Tensor PolicyLoss::operator()(const Tensor& logprobs, const Tensor& entropy, int64_t first) const {
  const auto part = [&](const Tensor& all) {
    return all.defined() ? all.narrow(0, first, logprobs.size(0)) : Tensor();
  };
  const auto report = [&](const char* name, const Tensor& values) {
    sums_->add(name, values.detach(), part(targets_.weights));
  };
  const Tensor sampled = part(targets_.sampled_logprobs);
  const Tensor old =
      targets_.old_logprobs.defined() ? part(targets_.old_logprobs) : logprobs.detach();
  const Tensor gaps = logprobs - old;
  report("train/ppo_kl", -gaps);
  report("train/entropy_loss", entropy);
  report("rollout/log_probs", old);
  if (sampled.defined()) {
    const Tensor& own = options_.old_is_sampled ? logprobs : old;
    report("train/train_rollout_logprob_abs_diff", (own - sampled).abs());
  }

  Correction correction;
  if (options_.correction.is_on()) {
    // REINFORCE has no ratio to the old weights, so its correction spans the whole way.
    const Tensor trained = options_.reinforces ? logprobs.detach() : old;
    correction = options_.corrects_beforehand()
                     ? correction_.map(part)
                     : correct(trained - sampled, options_.correction, nullptr);
    report("train/tis", correction.raw);
    report("train/tis_abs", (correction.raw - 1).abs());
    report("train/tis_clipfrac", correction.bounded);
    report("train/rejected_ratio", 1 - correction.kept);
    report("train/ois", bounded_exp(gaps));
  }
  if (opsm_kept_.defined()) {
    report("train/opsm_clipfrac", 1 - part(opsm_kept_));
  }

  const Tensor log_ratios = sequence_log_ratios_.defined() ? part(sequence_log_ratios_) : gaps;
  const PolicyTerm term = policy_term(log_ratios, logprobs, part(targets_.advantages), options_);
  Tensor loss = times(times(term.loss, correction.factors), part(opsm_kept_));
  report("train/pg_loss", times(loss, correction.kept));
  report("train/pg_clipfrac", term.is_clipped);

  if (options_.entropy_coef != 0) {
    loss = loss - options_.entropy_coef * entropy;
  }
  if (const Tensor reference = part(targets_.reference_logprobs); reference.defined()) {
    report("rollout/ref_log_probs", reference);
    if (options_.kl_coef > 0) {
      const Tensor kl = estimate_kl(logprobs - reference, options_.kl_estimator,
                                    options_.unbiased_kl ? bounded_exp(gaps) : Tensor());
      report("train/kl_loss", times(kl, correction.kept));
      loss = loss + options_.kl_coef * kl;
    }
  }
  Tensor sum = sums_->add("train/loss", times(loss, correction.kept), part(targets_.weights));
  // Sequence ratios were constants above, so this surrogate term supplies their gradient.
  return sequence_grads_.defined() ? sum + (logprobs * part(sequence_grads_)).sum() : sum;
}

}  // namespace inphase
