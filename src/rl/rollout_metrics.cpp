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

/// Acceptance metrics, averaged over the replies that had draft tokens.
Metrics describe_speculation(const Rollout& rollout) {
  std::vector<double> rates;
  std::vector<double> lengths;
  for (int64_t index = 0; index < rollout.all().size; ++index) {
    const Sample& sample = rollout[index];
    const auto accepted = static_cast<double>(sample.reply.accepted);
    const auto tokens = static_cast<double>(std::ranges::count(sample.loss_mask, 1));
    if (sample.reply.drafted > 0 && tokens > accepted) {
      rates.push_back(accepted / static_cast<double>(sample.reply.drafted));
      lengths.push_back(tokens / (tokens - accepted));
    }
  }
  if (rates.empty()) {
    return {};
  }
  return {{"rollout/spec_accept_rate", mean_of(rates)},
          {"rollout/spec_accept_length", mean_of(lengths)}};
}

}  // namespace

Metrics describe(const Rollout& rollout, int64_t version) {
  std::vector<double> lengths;
  std::vector<double> truncated;
  std::vector<double> staleness;
  const Sequences sequences = rollout.sequences(rollout.all());
  for (int64_t index = 0; index < rollout.all().size; ++index) {
    const Sample& sample = rollout[index];
    lengths.push_back(static_cast<double>(sequences.lengths()[index]));
    truncated.push_back(sample.reply.truncated ? 1 : 0);
    staleness.push_back(
        sample.versions.empty() ? 0 : static_cast<double>(version - sample.versions.front()));
  }
  std::ranges::sort(lengths);
  const double median = (lengths[(lengths.size() - 1) / 2] + lengths[lengths.size() / 2]) / 2;
  Metrics metrics = {
      {"rollout/truncated_ratio", mean_of(truncated)},
      {"rollout/response_len/mean", mean_of(lengths)},
      {"rollout/response_len/median", median},
      {"rollout/response_len/min", lengths.front()},
      {"rollout/response_len/max", lengths.back()},
      {"rollout/staleness/mean", mean_of(staleness)},
      {"rollout/staleness/max", std::ranges::max(staleness)},
  };
  metrics.merge(describe_rewards(rollout));
  metrics.merge(describe_speculation(rollout));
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
