#include "rl/advantages.h"

#include <algorithm>
#include <cmath>

namespace inphase {
namespace {

using Estimator = AdvantageOptions::Estimator;

struct Spread {
  double count = 0;
  double mean = 0;
  double deviation = 0;
};

Spread spread_of(std::span<const double> rewards) {
  std::vector<double> known;
  std::ranges::remove_copy_if(rewards, std::back_inserter(known),
                              [](double reward) { return std::isnan(reward); });
  if (known.empty()) {
    return {};
  }
  const auto count = static_cast<double>(known.size());
  // Summing differences makes the mean of equal rewards exactly that reward.
  double excess = 0;
  for (const double reward : known) {
    excess += reward - known.front();
  }
  const double mean = known.front() + excess / count;
  double squares = 0;
  for (const double reward : known) {
    squares += (reward - mean) * (reward - mean);
  }
  return {count, mean, std::sqrt(squares / std::max(count - 1, 1.0))};
}

/// Generalised advantage estimation. With no values and a lambda of 1, it gives discounted returns.
Tensor discount(const Sequences& sequences, const AdvantageInputs& inputs, const Tensor& penalties,
                const Tensor& values, double gamma, double lambda) {
  Tensor advantages = at::empty_like(values);
  auto advantage = advantages.accessor<double, 1>();
  const auto value = values.accessor<double, 1>();
  const auto penalty = penalties.accessor<double, 1>();
  const auto reward = inputs.rewards.accessor<double, 1>();
  int64_t first = 0;
  for (int64_t sequence = 0; sequence < std::ssize(sequences.lengths()); ++sequence) {
    const int64_t last = first + sequences.lengths()[sequence] - 1;
    for (int64_t t = last; t >= first; --t) {
      const double later =
          t == last ? reward[sequence] : gamma * (value[t + 1] + lambda * advantage[t + 1]);
      advantage[t] = later - penalty[t] - value[t];
    }
    first = last + 1;
  }
  return advantages;
}

}  // namespace

std::vector<double> compare_rewards(std::span<const double> rewards,
                                    const AdvantageOptions& options) {
  const Spread spread = spread_of(rewards);
  double baseline = 0;
  double divisor = 1;
  if (options.estimator == Estimator::kLeaveOneOut) {
    baseline = spread.mean;
    divisor = spread.count > 1 ? (spread.count - 1) / spread.count : 1;
  } else if (options.estimator == Estimator::kGroupMeanBaseline && options.subtract_mean) {
    baseline = spread.mean;
  } else if (options.estimator == Estimator::kGroup && options.subtract_mean) {
    baseline = spread.mean;
    divisor = options.divide_by_deviation ? spread.deviation + 1e-6 : 1;
  }
  std::vector<double> compared;
  for (const double reward : rewards) {
    const bool counts = !std::isnan(reward) && options.estimator != Estimator::kNone;
    compared.push_back(counts ? (reward - baseline) / divisor : 0);
  }
  return compared;
}

Advantages estimate_advantages(const Sequences& sequences, const AdvantageInputs& inputs,
                               const AdvantageOptions& options) {
  const Tensor zeros = at::zeros({sequences.targets()}, at::kDouble);
  const Tensor penalties = inputs.kl.defined() ? options.kl_coef * inputs.kl : zeros;
  if (options.estimator == Estimator::kCritic) {
    const Tensor advantages =
        discount(sequences, inputs, penalties, inputs.values, options.gamma, options.lambda);
    return {advantages, advantages + inputs.values};
  }
  Tensor returns = sequences.spread(inputs.rewards);
  if (options.estimator == Estimator::kReturns) {
    returns = discount(sequences, inputs, penalties, zeros, options.gamma, /*lambda=*/1);
  } else if (options.estimator == Estimator::kGroupMeanBaseline) {
    returns = returns - penalties;
  }
  return {returns, returns};
}

Tensor whiten(const Tensor& advantages) {
  if (advantages.size(0) < 2) {
    return at::zeros_like(advantages);
  }
  return (advantages - advantages.mean()) / (advantages.var() + 1e-8).sqrt();
}

}  // namespace inphase
