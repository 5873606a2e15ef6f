#include "rl/rollout_metrics.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <numeric>

namespace inphase {
namespace {

double mean_of(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

std::vector<double> known(std::vector<double> rewards) {
  std::erase_if(rewards, [](double reward) { return std::isnan(reward); });
  return rewards;
}

Metrics describe_rewards(const Rollout& rollout) {
  const std::vector<double> rewards = rollout.episode_rewards();
  Metrics metrics = {{"rollout/raw_reward", mean_of(known(rewards))},
                     {"rollout/zero_std/ratio", 0},
                     {"rollout/zero_std/all_zero_percentage", 0},
                     {"rollout/zero_std/all_one_percentage", 0}};
  const double share = 1 / static_cast<double>(rollout.members().size());
  std::vector<std::vector<double>> groups;
  for (const Range& members : rollout.members()) {
    const std::vector<double>& group = groups.emplace_back(
        known({rewards.begin() + members.begin, rewards.begin() + members.end()}));
    if (group.size() < 2 || std::ranges::count(group, group.front()) < std::ssize(group)) {
      continue;
    }
    metrics["rollout/zero_std/ratio"] += share;
    metrics["rollout/zero_std/all_zero_percentage"] += group.front() == 0 ? share : 0;
    metrics["rollout/zero_std/all_one_percentage"] += group.front() == 1 ? share : 0;
    ++metrics[c10::str("rollout/zero_std/count_", std::fixed, std::setprecision(1), group.front())];
  }
  for (const auto& [name, rate] : pass_rates(groups)) {
    metrics["passrate/" + name] = rate;
  }
  return metrics;
}

/// What outlines do not tell. Acceptance is averaged over the replies that had draft tokens.
Metrics describe_replies(const Rollout& rollout, int64_t version) {
  Metrics sums = {{"truncated", 0}, {"repetitive", 0}, {"staleness", 0}, {"drafted", 0}};
  int64_t most_stale = 0;
  for (const Sample& sample : rollout.own()) {
    const int64_t staleness = sample.versions.empty() ? 0 : version - sample.versions.front();
    most_stale = std::max(most_stale, staleness);
    sums["staleness"] += static_cast<double>(staleness);
    sums["truncated"] += sample.reply.truncated ? 1 : 0;
    sums["repetitive"] += sample.grade.repetitive ? 1 : 0;
    const auto accepted = static_cast<double>(sample.reply.accepted);
    const auto tokens = static_cast<double>(std::ranges::count(sample.loss_mask, 1));
    if (sample.reply.drafted > 0 && tokens > accepted) {
      ++sums["drafted"];
      sums["accept_rate"] += accepted / static_cast<double>(sample.reply.drafted);
      sums["accept_length"] += tokens / (tokens - accepted);
    }
  }
  const RankGroup& dp = rollout.mesh().dp;
  sums = sum_over(dp, sums);
  const auto samples = static_cast<double>(rollout.outlines().size());
  Metrics metrics = {
      {"rollout/truncated_ratio", sums["truncated"] / samples},
      {"rollout/repetition_frac", sums["repetitive"] / samples},
      {"rollout/staleness/mean", sums["staleness"] / samples},
      {"rollout/staleness/max", static_cast<double>(-dp.least(-most_stale))},
  };
  if (sums["drafted"] > 0) {
    metrics["rollout/spec_accept_rate"] = sums["accept_rate"] / sums["drafted"];
    metrics["rollout/spec_accept_length"] = sums["accept_length"] / sums["drafted"];
  }
  return metrics;
}

}  // namespace

Metrics describe(const Rollout& rollout, int64_t version) {
  std::vector<double> lengths(rollout.outlines().size());
  std::ranges::transform(rollout.outlines(), lengths.begin(), &Outline::targets);
  std::ranges::sort(lengths);
  const double median = (lengths[(lengths.size() - 1) / 2] + lengths[lengths.size() / 2]) / 2;
  Metrics metrics = {
      {"rollout/response_len/mean", mean_of(lengths)},
      {"rollout/response_len/median", median},
      {"rollout/response_len/min", lengths.front()},
      {"rollout/response_len/max", lengths.back()},
  };
  metrics.merge(describe_rewards(rollout));
  metrics.merge(describe_replies(rollout, version));
  return metrics;
}

Metrics pass_rates(const std::vector<std::vector<double>>& groups) {
  std::map<int64_t, std::vector<double>> chances;
  for (const std::vector<double>& group : groups) {
    const int64_t count = std::ssize(known(group));
    const int64_t wrong = count - std::ranges::count(group, 1.0);
    for (int64_t k = 1; k <= count; k *= 2) {
      double all_wrong = 1;
      for (int64_t drawn = 0; drawn < k; ++drawn) {
        all_wrong *= static_cast<double>(std::max<int64_t>(wrong - drawn, 0)) /
                     static_cast<double>(count - drawn);
      }
      chances[k].push_back(1 - all_wrong);
    }
  }
  Metrics rates;
  for (const auto& [k, values] : chances) {
    rates[c10::str("pass@", k)] = mean_of(values);
  }
  return rates;
}

}  // namespace inphase
