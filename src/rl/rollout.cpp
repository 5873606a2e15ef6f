#include "rl/rollout.h"

#include <algorithm>
#include <numeric>

#include "core/device.h"

namespace inphase {
namespace {

double mean_of(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

}  // namespace

int64_t Rollout::reply_tokens() const {
  int64_t count = 0;
  for (const Reply& reply : replies) {
    count += std::ssize(reply.tokens);
  }
  return count;
}

std::vector<Example> Rollout::examples(int64_t first, int64_t last, bool share_prompts) const {
  std::vector<Example> result;
  for (int64_t index = first; index < last; ++index) {
    const Tokens& prompt = prompts[index / group_size()].tokens;
    const Tokens& reply = replies[index].tokens;
    Example example = {.tokens = prompt,
                       .loss_mask = std::vector<uint8_t>(prompt.size(), 0),
                       .shared_tokens = share_prompts ? std::ssize(prompt) : 0,
                       .routes = replies[index].routes};
    example.tokens.insert(example.tokens.end(), reply.begin(), reply.end());
    example.loss_mask.resize(example.tokens.size(), 1);
    result.push_back(std::move(example));
  }
  return result;
}

PolicyTargets Rollout::targets(int64_t first, int64_t last, at::Device device) const {
  std::vector<float> token_advantages;
  std::vector<float> logprobs;
  for (int64_t index = first; index < last; ++index) {
    const std::vector<float>& sampled = replies[index].logprobs;
    logprobs.insert(logprobs.end(), sampled.begin(), sampled.end());
    token_advantages.resize(logprobs.size(), static_cast<float>(advantages[index]));
  }
  return {.advantages = upload(token_advantages, device),
          .sampled_logprobs = upload(logprobs, device)};
}

Metrics Rollout::metrics() const {
  std::vector<double> lengths;
  std::vector<double> truncated;
  for (const Reply& reply : replies) {
    lengths.push_back(static_cast<double>(reply.tokens.size()));
    truncated.push_back(reply.truncated ? 1 : 0);
  }
  std::vector<double> unanimous;
  for (auto group = rewards.begin(); group != rewards.end(); group += group_size()) {
    unanimous.push_back(std::count(group, group + group_size(), *group) == group_size() ? 1 : 0);
  }
  std::ranges::sort(lengths);
  const double median = (lengths[(lengths.size() - 1) / 2] + lengths[lengths.size() / 2]) / 2;
  return {
      {"rollout/raw_reward", mean_of(rewards)},
      {"rollout/advantages", mean_of(advantages)},
      {"rollout/zero_std/ratio", mean_of(unanimous)},
      {"rollout/truncated_ratio", mean_of(truncated)},
      {"rollout/response_len/mean", mean_of(lengths)},
      {"rollout/response_len/median", median},
      {"rollout/response_len/min", lengths.front()},
      {"rollout/response_len/max", lengths.back()},
  };
}

}  // namespace inphase
