#include "rl/policy_update.h"

#include <cmath>
#include <limits>
#include <numeric>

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
                           Shown shown)
    : policy_(policy),
      aux_(aux),
      options_(options),
      steps_done_(steps_done),
      shown_(shown),
      watch_(policy.model().device()),
      rollout_(
          policy, std::move(groups), review,
          {.mask_older_tokens = options.collect.mask_older_tokens,
           .minibatches = options.integer("updates_per_step"),
           .shown_groups = shown.all_values ? std::numeric_limits<int64_t>::max() : shown.groups,
           .grammars = options.sampling.grammars.get()}),
      sequences_(rollout_.sequences({0, std::ssize(rollout_.own())})),
      rewards_(review.shaped_rewards),
      metrics_(describe(rollout_, steps_done)) {
  pack();
  score_targets(/*scores_first=*/shown.all_values);
  if (rewards_.empty()) {
    compare_within_groups();
  }
}

void PolicyUpdate::pack() {
  int64_t targets_done = 0;
  for (const Rollout::Minibatch& minibatch : rollout_.minibatches()) {
    const Range targets = {targets_done, rollout_.sequences(minibatch.own).targets()};
    minibatches_.push_back(
        {minibatch, targets, policy_.pack_own(rollout_.examples(minibatch.own))});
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
  // The first update starts from the weights that sampled, so it has no drift to take out.
  for (size_t index = 1; loss.centering_top_k > 0 && index < minibatches_.size(); ++index) {
    Minibatch& minibatch = minibatches_[index];
    minibatch.likeliest = LikeliestTokens::of(policy_.model(), minibatch.microbatches, distribution,
                                              loss.centering_top_k);
  }
  old_ = loss.old_is_sampled ? sampled_ : score_each([&](const Minibatch& minibatch) {
    return first_old_is_known_ || &minibatch != &minibatches_.front()
               ? policy_.forward(minibatch.microbatches, distribution).logprobs
               : at::zeros({minibatch.targets.size});
  });
  if (const Model* reference = aux_.reference.get()) {
    const auto visit = aux_.parked_reference.visit();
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
    std::vector<Example> examples = rollout_.examples(minibatch.own);
    for (Example& example : examples) {
      example.routes = {};
      example.shared_tokens = packing.share_prompts ? example.shared_tokens : 0;
    }
    return score(*teacher, pack_own(*teacher, examples, packing.microbatch_tokens),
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
    const std::vector<double> kl =
        rollout_.from_all_ranks(sequences_.sum(kl_to_reference()), episodes.back().end());
    for (size_t index = 0; index < episodes.size(); ++index) {
      rewards[index] -= options_.kl_reward_coef * std::reduce(kl.begin() + episodes[index].begin,
                                                              kl.begin() + episodes[index].end());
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
  const AdvantageInputs inputs = {sequences_, rollout_.own_part(rewards_),
                                  options_.kl_reward_coef * kl, values_};
  estimates_ = given ? Advantages{scatter(given->advantages), scatter(given->returns)}
                     : options_.algorithm->advantages(inputs, options_);
  if (teacher_.defined()) {
    const Tensor reverse_kl =
        top_k_weights_.defined() ? top_k_weights_ * (old_ - teacher_) : old_ - teacher_;
    estimates_.advantages = estimates_.advantages - options_.number("distill_coef") * reverse_kl;
    report("train/opd_reverse_kl", reverse_kl);
  }
  if (options_.flag("whiten_advantages")) {
    estimates_.advantages = whiten(estimates_.advantages, sequences_);
  }

  metrics_["rollout/rewards"] = at::tensor(at::ArrayRef(rewards_)).mean().item<double>();
  report("rollout/advantages", estimates_.advantages);
  report("rollout/returns", estimates_.returns);
  report("rollout/kl", options_.kl_reward_coef > 0 ? kl : Tensor());
  report("rollout/values", values_);
  metrics_["perf/log_probs_time"] = watch_.lap();
}

/// This rank's part of the first rank's values.
Tensor PolicyUpdate::scatter(const Tensor& of_step) const {
  Tensors parts;
  int64_t first = 0;
  for (const Minibatch& minibatch : minibatches_) {
    const int64_t end = first + minibatch.deal.targets();
    parts.push_back(minibatch.deal.scatter(of_step.slice(0, std::exchange(first, end), end)));
  }
  return at::cat(parts);
}

/// Records the mean of the per-sample means.
void PolicyUpdate::report(const char* name, const Tensor& values) {
  if (values.defined()) {
    metrics_[name] =
        sequences_.total(sequences_.mean(values)) / static_cast<double>(rewards_.size());
  }
}

bool PolicyUpdate::trains_policy() const {
  return !aux_.critic || steps_done_ >= options_.integer("critic_warmup_steps");
}

void PolicyUpdate::update_critic(int64_t minibatch) {
  if (!aux_.critic) {
    return;
  }
  const Minibatch& part = minibatches_.at(minibatch);
  const auto send = [&](const Tensor& values) {
    return upload(values.to(at::kFloat), policy_.model().device());
  };
  MetricSums sums;
  const ValueLoss loss({send(rollout_.weights(part, options_.loss_mean)),
                        send(part.of(estimates_.returns)), send(part.of(values_))},
                       options_.number("value_clip"), sums);
  Metrics all = update_once(*aux_.critic, without_replay(part.microbatches), loss, sums,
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
  const Minibatch& part = minibatches_.at(minibatch);
  add_metrics(custom ? update_once(policy_, part.microbatches, part.deal.scatter(*custom), lr,
                                   options_.sampling.distribution)
                     : update_by_algorithm(minibatch, lr),
              "perf/actor_train_time");
}

Metrics PolicyUpdate::update_by_algorithm(int64_t minibatch, double lr) {
  const ops::Distribution distribution = options_.sampling.distribution;
  const PolicyLossOptions& options = options_.policy_loss;
  const Minibatch& part = minibatches_.at(minibatch);
  PolicyTargets targets = {
      .weights = rollout_.weights(part, options_.loss_mean),
      .advantages = part.of(estimates_.advantages),
      .sampled_logprobs = part.of(sampled_),
      .old_logprobs = first_old_is_known_ || minibatch > 0 ? part.of(old_) : Tensor(),
      .reference_logprobs = part.of(reference_),
  };
  if (options.looks_at_sequences() && (minibatch > 0 || options.old_is_sampled)) {
    targets.current_logprobs = to_host(policy_.forward(part.microbatches, distribution).logprobs);
  }
  MetricSums sums;
  const PolicyLoss loss(targets, rollout_.sequences(part.own), options, policy_.model().device(),
                        sums);
  if (!part.likeliest) {
    return update_once(policy_, part.microbatches, loss, sums, lr, distribution);
  }
  const CenteredLoss centered(loss, *part.likeliest, targets, options.correction,
                              policy_.model().device(), sums);
  Metrics metrics = update_once(policy_, part.microbatches, centered, sums, lr, distribution);
  // A step's metrics are means over all updates, and the first has none of these.
  const auto updates = static_cast<double>(minibatches_.size());
  for (const char* name : {"train/sc_sampler_head_mass", "train/sc_train_head_mass"}) {
    metrics[name] *= updates / (updates - 1);
  }
  return metrics;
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
    int64_t tokens = 0;
    for (const Sample& sample : rollout_.own()) {
      tokens += std::ssize(sample.prompt) + std::ssize(sample.reply.tokens);
    }
    metrics["perf/actor_train_tok_per_s"] =
        sequences_.total(at::tensor({tokens})) / metrics["perf/actor_train_time"];
  }
  return metrics;
}

std::span<const PolicyUpdate::Minibatch> PolicyUpdate::one_or_all(
    std::optional<int64_t> minibatch) const {
  return minibatch ? std::span(&minibatches_.at(*minibatch), 1) : std::span(minibatches_);
}

Range PolicyUpdate::samples_of(std::optional<int64_t> minibatch) const {
  return minibatch ? minibatches_.at(*minibatch).samples : Range{0, std::ssize(rewards_)};
}

std::vector<Group> PolicyUpdate::recorded_groups() const {
  const std::vector<Group>& groups = rollout_.shown();
  return {groups.begin(), groups.begin() + std::min(shown_.groups, std::ssize(groups))};
}

std::vector<Sample> PolicyUpdate::samples(std::optional<int64_t> minibatch) const {
  const Range wanted = samples_of(minibatch);
  std::vector<Sample> samples;
  int64_t place = 0;
  for (const Group& group : rollout_.shown()) {
    for (const Sample& sample : group.samples) {
      if (wanted.meet({place++, 1}).size > 0) {
        samples.push_back(sample);
      }
    }
  }
  return samples;
}

std::vector<double> PolicyUpdate::rewards(std::optional<int64_t> minibatch) const {
  const Range wanted = samples_of(minibatch);
  return {rewards_.begin() + wanted.begin, rewards_.begin() + wanted.end()};
}

PerTarget PolicyUpdate::known_values(std::optional<int64_t> minibatch) const {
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
  std::map<std::string, Tensors> parts;
  for (const Minibatch& part : one_or_all(minibatch)) {
    for (const auto& [name, values] : all) {
      if (values.defined()) {
        parts[name].push_back(part.deal.gather(part.of(values)));
      }
    }
    const Tensor weights = rollout_.weights(part, options_.loss_mean, samples_of(minibatch));
    parts["weights"].push_back(part.deal.gather(weights));
  }
  PerTarget known;
  for (const auto& [name, values] : parts) {
    known[name] = at::cat(values);
  }
  return known;
}

PerTarget PolicyUpdate::forward(int64_t minibatch) const {
  const Minibatch& part = minibatches_.at(minibatch);
  const Scores scores = policy_.forward(part.microbatches, options_.sampling.distribution);
  PerTarget known = known_values(minibatch);
  known["current_log_probs"] = part.deal.gather(scores.logprobs.cpu());
  known["entropy"] = part.deal.gather(scores.entropy.cpu());
  return known;
}

std::vector<double> PolicyUpdate::mean_advantages() const {
  const int64_t groups = std::min(shown_.groups, std::ssize(rollout_.members()));
  const int64_t episodes = groups > 0 ? rollout_.members()[groups - 1].end() : 0;
  return rollout_.from_all_ranks(sequences_.mean(estimates_.advantages),
                                 episodes > 0 ? rollout_.episodes()[episodes - 1].end() : 0);
}

}  // namespace inphase
