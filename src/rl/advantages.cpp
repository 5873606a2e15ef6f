#include "rl/advantages.h"

#include <algorithm>
#include <cmath>

namespace inphase {

GroupRewards GroupRewards::of(std::span<const double> rewards) {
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

Advantages spread_rewards(const AdvantageInputs& inputs, const Options& /*options*/) {
  const Tensor returns = inputs.sequences.spread(inputs.rewards);
  return {returns, returns};
}

Tensor gae(const AdvantageInputs& inputs, const Tensor& values, double gamma, double lambda) {
  const Sequences& sequences = inputs.sequences;
  Tensor advantages = at::empty_like(values);
  auto advantage = advantages.accessor<double, 1>();
  const auto value = values.accessor<double, 1>();
  const auto penalty = inputs.penalties.accessor<double, 1>();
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

Tensor whiten(const Tensor& advantages, const Sequences& sequences) {
  const double count = sequences.total_targets();
  if (count < 2) {
    return at::zeros_like(advantages);
  }
  const Tensor centred = advantages - sequences.total(advantages) / count;
  return centred / std::sqrt(sequences.total(centred.square()) / (count - 1) + 1e-8);
}

}  // namespace inphase
