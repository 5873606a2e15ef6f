#include "rl/collect.h"

#include <gtest/gtest.h>

#include <thread>

#include "core/error.h"
#include "rl/policy.h"

namespace inphase {
namespace {

class Collect : public testing::Test {
 protected:
  static std::vector<double> token_sums(const std::vector<int64_t>& prompts,
                                        const std::vector<Reply>& replies) {
    std::vector<double> rewards(replies.size());
    for (size_t i = 0; i < replies.size(); ++i) {
      const Tokens& tokens = replies[i].tokens;
      rewards[i] = std::accumulate(tokens.begin(), tokens.end(), 1000.0 * prompts[i]);
    }
    return rewards;
  }

  /// The second prompt's replies end at once, and the first's would take minutes.
  static Rollout endless() { return {.prompts = {{{1, 2}, 100000}, {{3}, 1}}}; }

  Policy policy_{ModelFolder(TINY_MODEL, /*random_seed=*/0), {}};
  SamplingOptions options_ = {.group_size = 3};
};

TEST_F(Collect, OverlappingChangesNoReplyOrReward) {
  Rollout expected = {.prompts = {{{1, 2}, 9}, {{3}, 1}, {{4, 5, 6}, 5}}};
  Rollout actual = expected;
  collect_in_turn(policy_.sampler, options_, {token_sums}, expected);

  std::vector<int64_t> order;
  const auto rewards = [&, caller = std::this_thread::get_id()](const auto& prompts,
                                                                const auto& replies) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    order.push_back(prompts.front());
    return token_sums(prompts, replies);
  };
  collect_overlapped(policy_.sampler, options_, {rewards}, actual);
  EXPECT_EQ(order, (std::vector<int64_t>{1, 2, 0}));
  EXPECT_EQ(actual.rewards, expected.rewards);
  ASSERT_EQ(actual.replies.size(), 9U);
  for (size_t i = 0; i < actual.replies.size(); ++i) {
    EXPECT_EQ(actual.replies[i].tokens, expected.replies[i].tokens);
  }
}

TEST_F(Collect, ARewardRunsDuringSamplingAndItsFailureEndsIt) {
  const auto failing = [](const auto&, const auto&) -> std::vector<double> { refuse("no"); };
  Rollout rollout = endless();
  EXPECT_THROW(collect_overlapped(policy_.sampler, options_, {failing}, rollout), InputError);
  EXPECT_LT(policy_.sampler.stats().decode_steps, 50000);
}

TEST_F(Collect, AStopRequestEndsSampling) {
  int polls = 0;
  Rollout rollout = endless();
  const Judge judge = {token_sums, [&] { return ++polls == 3; }};
  EXPECT_THROW(collect_overlapped(policy_.sampler, options_, judge, rollout), Interrupted);
  EXPECT_LT(policy_.sampler.stats().decode_steps, 50000);
}

TEST_F(Collect, TheSamplersErrorReachesTheCaller) {
  Rollout rollout = {.prompts = {{{-1}, 1}}};
  EXPECT_THROW(collect_overlapped(policy_.sampler, options_, {token_sums}, rollout), InputError);
}

}  // namespace
}  // namespace inphase
