#include "rl/options.h"

#include <algorithm>
#include <cmath>

namespace inphase {
namespace {

Schedule read_schedule(const Options& options, int64_t steps) {
  using Kind = Schedule::Kind;
  const std::optional<int64_t> decay_steps = options.get_if_set<int64_t>("decay_steps");
  const double by_fraction =
      options.number("warmup_fraction") * static_cast<double>(decay_steps.value_or(steps));
  return {
      .kind = options.choose<Kind>(
          "lr_schedule",
          {{"constant", Kind::kConstant}, {"linear", Kind::kLinear}, {"cosine", Kind::kCosine}}),
      .lr = options.number("lr"),
      .min_lr = options.number("min_lr"),
      .warmup_steps = std::max<int64_t>(options.integer("warmup_steps"), std::llround(by_fraction)),
      .decay_steps = decay_steps,
  };
}

CollectOptions read_collection(const Options& options) {
  return {
      .over_sampling = options.integer("over_sampling"),
      .filters = options.is_set("dynamic_filter"),
      .partial = options.flag("partial_rollout"),
      .mask_older_tokens = options.flag("mask_older_tokens"),
      .steps_ahead = options.integer("sample_ahead"),
      .max_staleness = options.get_if_set<int64_t>("max_staleness"),
  };
}

}  // namespace

RunOptions::RunOptions(Options options, RunSetup setup)
    : Options(std::move(options)),
      RunSetup(std::move(setup)),
      preferences(PreferenceOptions::read(*this)),
      batch_size(integer("batch_size")),
      loss_mean(choose<LossMean>("loss_mean",
                                 {{"token", LossMean::kToken}, {"sequence", LossMean::kSequence}})),
      schedule(read_schedule(*this, steps)) {
  require(row_count > 0, "there are no rows to train on");
  for (const char* name : {"batch_size", "updates_per_step"}) {
    require(integer(name) > 0, name, " must be positive, but is ", integer(name));
  }
  if (text("algorithm") == "sft" || preferences) {
    return;
  }
  algorithm = &find_algorithm(text("algorithm"));
  collect = read_collection(*this);
  policy_loss = PolicyLossOptions::read(*this);
  kl_reward_coef = std::ranges::count(algorithm->options, "kl_coef") > 0 ? number("kl_coef") : 0;
  sampling.keep_routes = flag("routing_replay");
  sampling.distribution.validate();
  require(!sampling.distribution.is_greedy(),
          "learning from replies needs a temperature above 0, or nothing new is ever tried");
}

int64_t RunOptions::batch_size_at(int64_t step) const {
  const int64_t left = row_count - step % ceil_div(row_count, batch_size) * batch_size;
  return collect.is_dynamic() ? batch_size : std::min(batch_size, left);
}

double RunOptions::critic_lr_at(int64_t step) const {
  Schedule own = schedule;
  own.lr = get_if_set<double>("critic_lr").value_or(schedule.lr);
  own.min_lr *= schedule.lr > 0 ? own.lr / schedule.lr : 0;
  return own.rate(step, steps);
}

}  // namespace inphase
