#include "rl/lesson.h"

#include "core/autograd.h"
#include "rl/replicas.h"
#include "rl/rollout_metrics.h"
#include "rl/stopwatch.h"

namespace inphase {
namespace {

Tensor to_host(const Tensor& values) {
  return values.to(at::kCPU, at::kDouble);
}

Json to_message(const Tensor& values) {
  const Tensor dense = to_host(values.detach()).contiguous();
  const double* first = dense.const_data_ptr<double>();
  return to_bytes(std::vector(first, first + dense.numel()));
}

Tensor from_message(const Json& message) {
  const std::vector<double> values = from_bytes<double>(message);
  return at::tensor(at::ArrayRef(values));
}

Review ask_for_review(const Mesh& mesh, const Hooks& hooks, const std::vector<Group>& groups) {
  if (!hooks.review) {
    return {};
  }
  const Json message = ask_first_rank(mesh, [&] {
    const Review review = hooks.review(groups);
    return Json::array({review.removed, review.rewards, review.shaped_rewards});
  });
  return {message[0].get<std::vector<bool>>(), message[1].get<std::vector<double>>(),
          message[2].get<std::vector<double>>()};
}

}  // namespace

Lesson::Lesson(const Model& policy, Companions& companions, const RunOptions& options,
               const Hooks& hooks, std::vector<Group> groups, int64_t steps_done)
    : policy_(policy),
      companions_(companions),
      options_(options),
      hooks_(hooks),
      steps_done_(steps_done),
      review_(ask_for_review(policy.mesh(), hooks, groups)),
      rollout_(std::move(groups), review_, options.collect.mask_older_tokens),
      sequences_(rollout_.sequences(rollout_.all())),
      metrics_(describe(rollout_, steps_done)) {}

Metrics Lesson::learn(Trainee& trainee) {
  Stopwatch watch(policy_.device());
  plan_updates();
  score_targets();
  compare_within_groups();
  find_advantages();
  metrics_["perf/log_probs_time"] = watch.lap();

  const double lr = options_.schedule.rate(steps_done_, options_.steps);
  const bool policy_learns = !companions_.critic || steps_done_ >= options_.critic.warmup_steps;
  const auto add = [&](const Metrics& of_update) {
    for (const auto& [name, value] : of_update) {
      metrics_[name] += value / static_cast<double>(updates_.size());
    }
  };
  for (const Update& update : updates_) {
    if (companions_.critic) {
      const ValueLoss::Targets targets = {rollout_.weights(update.samples, options_.loss_mean),
                                          update.of(estimates_.returns), update.of(values_)};
      add(companions_.critic->update(update.microbatches, targets, steps_done_));
      metrics_["perf/critic_train_time"] += watch.lap();
    }
    if (policy_learns) {
      add(hooks_.loss ? update_by_hook(trainee, update, lr) : update_policy(trainee, update, lr));
      metrics_["perf/actor_train_time"] += watch.lap();
    }
  }
  metrics_["train/skipped"] = metrics_["train/skipped"] > 0 ? 1 : 0;
  if (policy_learns) {
    size_t tokens = 0;
    for (int64_t index = 0; index < rollout_.all().size; ++index) {
      tokens += rollout_[index].prompt.size() + rollout_[index].reply.tokens.size();
    }
    metrics_["perf/actor_train_tok_per_s"] =
        static_cast<double>(tokens) / metrics_["perf/actor_train_time"];
  }
  return metrics_;
}

void Lesson::plan_updates() {
  int64_t targets_done = 0;
  for (const Range& samples : rollout_.split(options_.updates_per_step)) {
    const std::vector<Example> examples = rollout_.examples(samples, options_.share_prompts);
    const Range targets = {targets_done, rollout_.sequences(samples).targets()};
    updates_.push_back({samples, targets, pack(policy_, examples, options_.microbatch_tokens)});
    targets_done = targets.end();
  }
}

Tensor Lesson::score_updates(const std::function<Tensor(const Update&)>& score_one) const {
  Tensors parts;
  for (const Update& update : updates_) {
    parts.push_back(to_host(score_one(update)));
  }
  return at::cat(parts);
}

void Lesson::score_targets() {
  const ops::Distribution distribution = options_.sampling.distribution;
  const PolicyLossOptions& loss = options_.policy_loss;
  sampled_ = rollout_.at_targets(
      [](const Sample& sample) -> const auto& { return sample.reply.logprobs; });
  if (!sampled_.defined() && (loss.old_is_sampled || loss.correction.is_on())) {
    mesh().together([] {
      refuse(
          "--use-rollout-logprobs and the corrections need the sampler's log-probabilities, "
          "but the generate hook has not set a sample's rollout_log_probs");
    });
  }
  first_old_is_known_ = loss.old_is_sampled || loss.corrects_beforehand() || hooks_.advantages ||
                        hooks_.loss || options_.advantages.rewards_kl() ||
                        options_.advantages.distill_coef;
  old_ = loss.old_is_sampled ? sampled_ : score_updates([&](const Update& update) {
    return first_old_is_known_ || &update != &updates_.front()
               ? score(policy_, update.microbatches, distribution).logprobs
               : at::zeros({update.targets.size});
  });
  if (const Model* reference = companions_.reference.get()) {
    reference_ = score_updates([&](const Update& update) {
      return score(*reference, without_replay(update.microbatches), distribution).logprobs;
    });
  }
  if (options_.advantages.distill_coef) {
    teacher_ = teacher_logprobs();
  }
  if (const Critic* critic = companions_.critic.get()) {
    values_ =
        score_updates([&](const Update& update) { return critic->values(update.microbatches); });
  }
}

Tensor Lesson::teacher_logprobs() const {
  const Model* teacher = companions_.teacher.get();
  if (teacher == nullptr) {
    Tensor given = rollout_.at_targets(
        [](const Sample& sample) -> const auto& { return sample.grade.teacher_logprobs; });
    require(given.defined(), "a sample lacks its teacher's log-probabilities");
    return given;
  }
  return score_updates([&](const Update& update) {
    std::vector<Example> examples = rollout_.examples(update.samples, options_.share_prompts);
    for (Example& example : examples) {
      example.routes = {};
    }
    return score(*teacher, pack(*teacher, examples, options_.microbatch_tokens),
                 {options_.sampling.distribution.temperature})
        .logprobs;
  });
}

Tensor Lesson::kl_to_reference() const {
  return options_.advantages.rewards_kl()
             ? estimate_kl(old_ - reference_, options_.policy_loss.kl_estimator)
             : Tensor();
}

void Lesson::compare_within_groups() {
  if (!review_.shaped_rewards.empty()) {
    rewards_ = review_.shaped_rewards;
    return;
  }
  const AdvantageOptions& options = options_.advantages;
  const std::vector<Range>& episodes = rollout_.episodes();
  std::vector<double> rewards = rollout_.episode_rewards();
  // RLOO takes an episode for one action, so its baseline includes the others' KL.
  if (options.estimator == AdvantageOptions::Estimator::kLeaveOneOut && options.rewards_kl()) {
    const Tensor kl = sequences_.sum(kl_to_reference());
    for (size_t index = 0; index < episodes.size(); ++index) {
      const Tensor own = kl.narrow(0, episodes[index].begin, episodes[index].size);
      rewards[index] -= options.kl_coef * own.sum().item<double>();
    }
  }
  for (const Range& members : rollout_.members()) {
    const std::vector<double> compared =
        compare_rewards(std::span(rewards).subspan(members.begin, members.size), options);
    for (int64_t member = 0; member < members.size; ++member) {
      rewards_.insert(rewards_.end(), episodes[members.begin + member].size, compared[member]);
    }
  }
}

void Lesson::find_advantages() {
  const AdvantageOptions& options = options_.advantages;
  const AdvantageInputs inputs = {at::tensor(at::ArrayRef(rewards_)), kl_to_reference(), values_};
  if (hooks_.advantages) {
    const Json message = ask_first_rank(mesh(), [&] {
      const Update whole = {rollout_.all(), {0, sequences_.targets()}};
      PerTarget given =
          hooks_.advantages(rollout_.copy(whole.samples), rewards_, known_values(whole));
      return Json::array({to_message(given.at("advantages")), to_message(given.at("returns"))});
    });
    estimates_ = {from_message(message[0]), from_message(message[1])};
  } else {
    estimates_ = estimate_advantages(sequences_, inputs, options);
  }
  if (options.distill_coef) {
    estimates_.advantages = estimates_.advantages - *options.distill_coef * (old_ - teacher_);
    report("train/opd_reverse_kl", old_ - teacher_);
  }
  if (options.whiten) {
    estimates_.advantages = whiten(estimates_.advantages);
  }

  metrics_["rollout/rewards"] = inputs.rewards.mean().item<double>();
  report("rollout/advantages", estimates_.advantages);
  report("rollout/returns", estimates_.returns);
  report("rollout/kl", inputs.kl);
  report("rollout/values", values_);
  if (hooks_.record) {
    ask_first_rank(mesh(), [&] {
      const Tensor means = sequences_.mean(estimates_.advantages);
      const double* first = means.const_data_ptr<double>();
      hooks_.record(rollout_.groups(), {first, first + means.numel()});
      return Json();
    });
  }
}

/// As a mean over the samples, of each one's mean.
void Lesson::report(const char* name, const Tensor& values) {
  if (values.defined()) {
    metrics_[name] = sequences_.mean(values).mean().item<double>();
  }
}

PerTarget Lesson::known_values(const Update& update) const {
  const Tensor kl = kl_to_reference();
  const PerTarget all = {
      {"log_probs", old_},
      {"rollout_log_probs", sampled_},
      {"ref_log_probs", reference_},
      {"teacher_log_probs", teacher_},
      {"values", values_},
      {"kl", kl.defined() ? kl : at::zeros_like(old_)},
      {"advantages", estimates_.advantages},
      {"returns", estimates_.returns},
  };
  PerTarget known = {
      {"weights", rollout_.weights(update.samples, options_.loss_mean).to(at::kFloat)}};
  for (const auto& [name, values] : all) {
    if (values.defined()) {
      known[name] = update.of(values).to(at::kFloat);
    }
  }
  return known;
}

Metrics Lesson::update_policy(Trainee& trainee, const Update& update, double lr) const {
  const ops::Distribution distribution = options_.sampling.distribution;
  const PolicyLossOptions& options = options_.policy_loss;
  const bool is_first = &update == &updates_.front();
  PolicyTargets targets = {
      .weights = rollout_.weights(update.samples, options_.loss_mean),
      .advantages = update.of(estimates_.advantages),
      .sampled_logprobs = update.of(sampled_),
      .old_logprobs = first_old_is_known_ || !is_first ? update.of(old_) : Tensor(),
      .reference_logprobs = update.of(reference_),
  };
  if (options.looks_at_sequences() && (!is_first || options.old_is_sampled)) {
    targets.current_logprobs = to_host(score(policy_, update.microbatches, distribution).logprobs);
  }
  MetricSums sums;
  const PolicyLoss loss(targets, rollout_.sequences(update.samples), options, policy_.device(),
                        sums);
  return trainee.update(update.microbatches, distribution, loss, sums, lr);
}

/// The hook sees the whole update at once, whatever the layout, so its gradient is taken first.
Metrics Lesson::update_by_hook(Trainee& trainee, const Update& update, double lr) const {
  const ops::Distribution distribution = options_.sampling.distribution;
  const Scores scores = score(policy_, update.microbatches, distribution);
  const Json message = ask_first_rank(mesh(), [&] {
    const at::AutoGradMode grad_mode(true);
    PerTarget known = known_values(update);
    const Tensor logprobs = known["current_log_probs"] = as_leaf(scores.logprobs.cpu().clone());
    const Tensor entropy = known["entropy"] = as_leaf(scores.entropy.cpu().clone());
    const auto rewards = rewards_.begin() + update.samples.begin;
    auto [loss, metrics] =
        hooks_.loss(rollout_.copy(update.samples), {rewards, rewards + update.samples.size}, known);
    run_backward(loss + 0 * logprobs.sum());
    metrics["train/loss"] = loss.item<double>();
    return Json::array({metrics, to_message(logprobs.grad()),
                        entropy.grad().defined() ? to_message(entropy.grad()) : Json()});
  });
  const auto receive = [&](const Json& values) {
    return values.is_null() ? Tensor()
                            : upload(from_message(values).to(at::kFloat), policy_.device());
  };
  auto metrics = message[0].get<Metrics>();
  const GivenGradient loss(receive(message[1]), receive(message[2]));
  metrics.merge(trainee.update(update.microbatches, distribution, loss, {}, lr));
  return metrics;
}

}  // namespace inphase
