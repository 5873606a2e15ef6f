#include "rl/collect.h"

#include <gtest/gtest.h>

#include <thread>

#include "core/error.h"
#include "rl/policy.h"

namespace inphase {
namespace {

class Collect : public testing::Test {
 protected:
  /// The second prompt's replies end at once, and the first's would take minutes.
  static std::vector<Prompt> endless() { return {{{1, 2}, 100000}, {{3}, 1}}; }

  std::vector<Reply> overlapped(const std::vector<Prompt>& prompts, Watcher watcher) {
    if (!watcher.on_group) {
      watcher.on_group = [](int64_t, const std::vector<Reply>&) {};
    }
    return generate_overlapped(policy_.sampler, prompts, options_, watcher, [] {});
  }

  Policy policy_{ModelFolder(TINY_MODEL, /*random_seed=*/0), {}};
  SamplingOptions options_ = {.group_size = 3};
};

TEST_F(Collect, OverlappingChangesNoReply) {
  const std::vector<Prompt> prompts = {{{1, 2}, 9}, {{3}, 1}, {{4, 5, 6}, 5}};
  const std::vector<Reply> expected = policy_.sampler.generate(prompts, options_);

  std::vector<int64_t> order;
  const auto on_group = [&, caller = std::this_thread::get_id()](int64_t prompt,
                                                                 const auto& replies) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    EXPECT_EQ(replies.back().tokens, expected[3 * prompt + 2].tokens);
    order.push_back(prompt);
  };
  const std::vector<Reply> actual = overlapped(prompts, {.on_group = on_group});
  EXPECT_EQ(order, (std::vector<int64_t>{1, 2, 0}));
  ASSERT_EQ(actual.size(), 9U);
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_EQ(actual[i].tokens, expected[i].tokens);
  }
}

TEST_F(Collect, TheWatcherRunsDuringSamplingAndItsFailureEndsIt) {
  const auto failing = [](int64_t, const auto&) { refuse("no"); };
  EXPECT_THROW(overlapped(endless(), {.on_group = failing}), InputError);
  EXPECT_LT(policy_.sampler.stats().decode_steps, 50000);
}

TEST_F(Collect, AStopRequestEndsSampling) {
  int polls = 0;
  EXPECT_THROW(overlapped(endless(), {[&] { return ++polls == 3; }}), Interrupted);
  EXPECT_LT(policy_.sampler.stats().decode_steps, 50000);
}

TEST_F(Collect, HavingEnoughSetsTheRestAside) {
  bool enough = false;
  const std::vector<Reply> replies =
      overlapped(endless(), {.on_group = [&](int64_t, const auto&) { enough = true; },
                             .has_enough = [&] { return enough; }});
  ASSERT_EQ(replies.size(), 6U);
  EXPECT_FALSE(replies.front().ended);
  EXPECT_FALSE(replies.front().tokens.empty());
  EXPECT_TRUE(replies.back().ended);
}

TEST_F(Collect, RepliesThatWereSetAsideEndAsIfTheyHadNotBeen) {
  Prompt prompt = {{1, 2}, 9};
  const std::vector<Reply> expected = policy_.sampler.generate({prompt}, options_);
  int steps = 0;
  prompt.begun =
      policy_.sampler.generate({prompt}, options_, {.has_enough = [&] { return steps++ == 4; }});
  ASSERT_EQ(prompt.begun.front().tokens.size(), 4U);
  const std::vector<Reply> actual = policy_.sampler.generate({prompt}, options_);
  for (size_t i = 0; i < actual.size(); ++i) {
    EXPECT_EQ(actual[i].tokens, expected[i].tokens);
  }
}

TEST_F(Collect, TheSamplersErrorReachesTheCaller) {
  EXPECT_THROW(overlapped({{{-1}, 1}}, {}), InputError);
}

}  // namespace
}  // namespace inphase
