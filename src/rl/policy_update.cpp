#include "rl/policy_update.h"

#include <cmath>

#include "rl/rollout_metrics.h"

namespace inphase {
namespace {

Tensor to_host(const Tensor& values) {
  return values.to(at::kCPU, at::kDouble);
}

/// Drops the recorded expert routes, for a model that does not use routing replay.
std::vector<Microbatch> without_replay(std::vector<Microbatch> microbatches) {
  for (Microbatch& microbatch : microbatches) {
    microbatch.batch.routing = {};
  }
  return microbatches;
}

}  // namespace

PolicyUpdate::PolicyUpdate(Trainer& policy, AuxModels& aux, const RunOptions& options,
                           std::vector<Group> groups, const Review& review, int64_t steps_done,
                           bool scores_first)
    : policy_(policy),
      aux_(aux),
      options_(options),
      steps_done_(steps_done),
      watch_(policy.model().device()),
      rollout_(std::move(groups), review, options.collect.mask_older_tokens),
      sequences_(rollout_.sequences(rollout_.all())),
      rewards_(review.shaped_rewards),
      metrics_(describe(rollout_, steps_done)) {
  split();
  score_targets(scores_first);
  if (rewards_.empty()) {
    compare_within_groups();
  }
}

void PolicyUpdate::split() {
  int64_t targets_done = 0;
  for (const Range& samples : rollout_.split(options_.integer("updates_per_step"))) {
    const Range targets = {targets_done, rollout_.sequences(samples).targets()};
    minibatches_.push_back({samples, targets, policy_.pack(rollout_.examples(samples))});
    targets_done = targets.end();
  }
}

Tensor PolicyUpdate::score_each(const std::function<Tensor(const Minibatch&)>& score_one) const {
  Tensors parts;
  for (const Minibatch& minibatch : minibatches_) {
    parts.push_back(to_host(score_one(minibatch)));
  }
  return at::cat(parts);
}

void PolicyUpdate::score_targets(bool scores_first) {
  const ops::Distribution distribution = options_.sampling.distribution;
  const PolicyLossOptions& loss = options_.policy_loss;
  sampled_ = rollout_.at_targets(
      [](const Sample& sample) -> const auto& { return sample.reply.logprobs; });
  if (!sampled_.defined() && (loss.old_is_sampled || loss.correction.is_on())) {
    policy_.mesh().together([] {
      refuse(
          "--use-rollout-logprobs and the corrections need the sampler's log-probabilities, "
          "but the generate hook has not set a sample's rollout_log_probs");
    });
  }
  first_old_is_known_ = scores_first || loss.old_is_sampled || loss.corrects_beforehand() ||
                        options_.kl_reward_coef > 0 || options_.is_set("teacher");
  old_ = loss.old_is_sampled ? sampled_ : score_each([&](const Minibatch& minibatch) {
    return first_old_is_known_ || &minibatch != &minibatches_.front()
               ? policy_.forward(minibatch.microbatches, distribution).logprobs
               : at::zeros({minibatch.targets.size});
  });
  if (const Model* reference = aux_.reference.get()) {
    reference_ = score_each([&](const Minibatch& minibatch) {
      return score(*reference, without_replay(minibatch.microbatches), distribution).logprobs;
    });
  }
  if (options_.is_set("teacher")) {
    teacher_ = teacher_logprobs();
    if (const int64_t top_k = options_.integer("distill_top_k"); top_k > 0) {
      // Importance weights, from the sampled distribution to the policy's renormalised top k.
      const ops::Distribution likeliest = {
          .temperature = distribution.temperature, .top_k = top_k, .keeps_target = false};
      const Tensor within = score_each([&](const Minibatch& minibatch) {
        return policy_.forward(minibatch.microbatches, likeliest).logprobs;
      });
      top_k_weights_ = (within - old_).exp();
    }
  }
  if (const Trainer* critic = aux_.critic.get()) {
    values_ = score_each([&](const Minibatch& minibatch) {
      return critic->forward(without_replay(minibatch.microbatches)).logprobs;
    });
  }
}

Tensor PolicyUpdate::teacher_logprobs() const {
  const Model* teacher = aux_.teacher.get();
  if (teacher == nullptr) {
    Tensor given = rollout_.at_targets(
        [](const Sample& sample) -> const auto& { return sample.grade.teacher_logprobs; });
    require(given.defined(), "a sample lacks its teacher's log-probabilities");
    return given;
  }
  const TrainerOptions& packing = policy_.options();
  return score_each([&](const Minibatch& minibatch) {
    std::vector<Example> examples = rollout_.examples(minibatch.samples);
    for (Example& example : examples) {
      example.routes = {};
      example.shared_tokens = packing.share_prompts ? example.shared_tokens : 0;
    }
    return score(*teacher, pack(*teacher, examples, packing.microbatch_tokens),
                 {options_.sampling.distribution.temperature})
        .logprobs;
  });
}

Tensor PolicyUpdate::kl_to_reference() const {
  return options_.kl_reward_coef > 0
             ? estimate_kl(old_ - reference_, options_.policy_loss.kl_estimator)
             : at::zeros_like(old_);
}

void PolicyUpdate::compare_within_groups() {
  const Algorithm& algorithm = *options_.algorithm;
  const std::vector<Range>& episodes = rollout_.episodes();
  std::vector<double> rewards = rollout_.episode_rewards();
  if (algorithm.has_kl_in_baseline && options_.kl_reward_coef > 0) {
    const Tensor kl = sequences_.sum(kl_to_reference());
    for (size_t index = 0; index < episodes.size(); ++index) {
      const Tensor own = kl.narrow(0, episodes[index].begin, episodes[index].size);
      rewards[index] -= options_.kl_reward_coef * own.sum().item<double>();
    }
  }
  for (const Range& members : rollout_.members()) {
    const auto group = std::span(rewards).subspan(members.begin, members.size);
    const Baseline baseline =
        algorithm.baseline ? algorithm.baseline(GroupRewards::of(group), options_) : Baseline();
    for (int64_t member = 0; member < members.size; ++member) {
      const bool counts = algorithm.uses_rewards && !std::isnan(group[member]);
      rewards_.insert(rewards_.end(), episodes[members.begin + member].size,
                      counts ? (group[member] - baseline.value) / baseline.divisor : 0);
    }
  }
}

void PolicyUpdate::find_advantages(const std::optional<Advantages>& given) {
  const Tensor kl = kl_to_reference();
  const AdvantageInputs inputs = {sequences_, at::tensor(at::ArrayRef(rewards_)),
                                  options_.kl_reward_coef * kl, values_};
  estimates_ = given ? *given : options_.algorithm->advantages(inputs, options_);
  if (teacher_.defined()) {
    const Tensor reverse_kl =
        top_k_weights_.defined() ? top_k_weights_ * (old_ - teacher_) : old_ - teacher_;
    estimates_.advantages = estimates_.advantages - options_.number("distill_coef") * reverse_kl;
    report("train/opd_reverse_kl", reverse_kl);
  }
  if (options_.flag("whiten_advantages")) {
    estimates_.advantages = whiten(estimates_.advantages);
  }

  metrics_["rollout/rewards"] = inputs.rewards.mean().item<double>();
  report("rollout/advantages", estimates_.advantages);
  report("rollout/returns", estimates_.returns);
  report("rollout/kl", options_.kl_reward_coef > 0 ? kl : Tensor());
  report("rollout/values", values_);
  metrics_["perf/log_probs_time"] = watch_.lap();
}

/// Records the mean of the per-sample means.
void PolicyUpdate::report(const char* name, const Tensor& values) {
  if (values.defined()) {
    metrics_[name] = sequences_.mean(values).mean().item<double>();
  }
}

bool PolicyUpdate::trains_policy() const {
  return !aux_.critic || steps_done_ >= options_.integer("critic_warmup_steps");
}

void PolicyUpdate::update_critic(int64_t minibatch) {
  if (!aux_.critic) {
    return;
  }
  const Minibatch& own = minibatches_.at(minibatch);
  const auto send = [&](const Tensor& values) {
    return upload(values.to(at::kFloat), policy_.model().device());
  };
  MetricSums sums;
  const ValueLoss loss({send(rollout_.weights(own.samples, options_.loss_mean)),
                        send(own.of(estimates_.returns)), send(own.of(values_))},
                       options_.number("value_clip"), sums);
  Metrics all = update_once(*aux_.critic, without_replay(own.microbatches), loss, sums,
                            options_.critic_lr_at(steps_done_));
  add_metrics({{"train/value_loss", all["train/value_loss"]},
               {"train/value_clipfrac", all["train/value_clipfrac"]},
               {"train/critic-grad_norm", all["train/grad_norm"]},
               {"train/critic-lr-pg_0", all["train/lr-pg_0"]},
               {"train/skipped", all["train/skipped"]}},
              "perf/critic_train_time");
}

void PolicyUpdate::update_policy(int64_t minibatch, const std::optional<LossGradient>& custom) {
  const double lr = options_.lr_at(steps_done_);
  add_metrics(custom ? update_once(policy_, minibatches_.at(minibatch).microbatches, *custom, lr,
                                   options_.sampling.distribution)
                     : update_by_algorithm(minibatch, lr),
              "perf/actor_train_time");
}

Metrics PolicyUpdate::update_by_algorithm(int64_t minibatch, double lr) {
  const ops::Distribution distribution = options_.sampling.distribution;
  const PolicyLossOptions& options = options_.policy_loss;
  const Minibatch& own = minibatches_.at(minibatch);
  PolicyTargets targets = {
      .weights = rollout_.weights(own.samples, options_.loss_mean),
      .advantages = own.of(estimates_.advantages),
      .sampled_logprobs = own.of(sampled_),
      .old_logprobs = first_old_is_known_ || minibatch > 0 ? own.of(old_) : Tensor(),
      .reference_logprobs = own.of(reference_),
  };
  if (options.looks_at_sequences() && (minibatch > 0 || options.old_is_sampled)) {
    targets.current_logprobs = to_host(policy_.forward(own.microbatches, distribution).logprobs);
  }
  MetricSums sums;
  const PolicyLoss loss(targets, rollout_.sequences(own.samples), options, policy_.model().device(),
                        sums);
  return update_once(policy_, own.microbatches, loss, sums, lr, distribution);
}

void PolicyUpdate::add_metrics(const Metrics& of_minibatch, const char* time_name) {
  for (const auto& [name, value] : of_minibatch) {
    metrics_[name] += value / static_cast<double>(minibatches_.size());
  }
  metrics_[time_name] += watch_.lap();
}

Metrics PolicyUpdate::metrics() const {
  Metrics metrics = metrics_;
  metrics["train/skipped"] = metrics["train/skipped"] > 0 ? 1 : 0;
  if (trains_policy()) {
    size_t tokens = 0;
    for (int64_t index = 0; index < rollout_.all().size; ++index) {
      tokens += rollout_[index].prompt.size() + rollout_[index].reply.tokens.size();
    }
    metrics["perf/actor_train_tok_per_s"] =
        static_cast<double>(tokens) / metrics["perf/actor_train_time"];
  }
  return metrics;
}

PolicyUpdate::Minibatch PolicyUpdate::ranges_of(std::optional<int64_t> minibatch) const {
  if (!minibatch) {
    return {rollout_.all(), {0, sequences_.targets()}};
  }
  return {minibatches_.at(*minibatch).samples, minibatches_.at(*minibatch).targets};
}

std::vector<Sample> PolicyUpdate::samples(std::optional<int64_t> minibatch) const {
  return rollout_.copy(ranges_of(minibatch).samples);
}

std::vector<double> PolicyUpdate::rewards(std::optional<int64_t> minibatch) const {
  const Range own = ranges_of(minibatch).samples;
  return {rewards_.begin() + own.begin, rewards_.begin() + own.end()};
}

PerTarget PolicyUpdate::known_values(std::optional<int64_t> minibatch) const {
  const Minibatch own = ranges_of(minibatch);
  const PerTarget all = {
      {"log_probs", old_},
      {"rollout_log_probs", sampled_},
      {"ref_log_probs", reference_},
      {"teacher_log_probs", teacher_},
      {"values", values_},
      {"kl", kl_to_reference()},
      {"advantages", estimates_.advantages},
      {"returns", estimates_.returns},
  };
  PerTarget known = {{"weights", rollout_.weights(own.samples, options_.loss_mean).to(at::kFloat)}};
  for (const auto& [name, values] : all) {
    if (values.defined()) {
      known[name] = own.of(values).to(at::kFloat);
    }
  }
  return known;
}

PerTarget PolicyUpdate::forward(int64_t minibatch) const {
  const Scores scores =
      policy_.forward(minibatches_.at(minibatch).microbatches, options_.sampling.distribution);
  PerTarget known = known_values(minibatch);
  known["current_log_probs"] = scores.logprobs.cpu().clone();
  known["entropy"] = scores.entropy.cpu().clone();
  return known;
}

std::vector<double> PolicyUpdate::mean_advantages() const {
  const Tensor means = sequences_.mean(estimates_.advantages);
  const double* first = means.const_data_ptr<double>();
  return {first, first + means.numel()};
}

}  // namespace inphase
