#include "sample/scheduler.h"

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>

#include "core/error.h"
#include "kernels/chunk.h"

namespace inphase {
namespace {

using kernels::kPageTokens;

constexpr int32_t kStopToken = 0;

CacheLayout layout_with_slots_of(int64_t floats) {
  CacheLayout layout;
  layout.add_per_token({.shape = {4}, .dtype = at::kFloat});
  layout.add_per_slot({.shape = {floats}, .dtype = at::kFloat});
  return layout;
}

/// Prompts and options of many shapes, with a budget between the least and all that they can use.
struct Workload {
  explicit Workload(uint32_t seed) {
    std::mt19937 random(seed);
    const auto below = [&](int64_t bound) { return static_cast<int64_t>(random() % bound); };
    layout = layout_with_slots_of(below(2000));
    options = {
        .group_size = 1 + below(5), .stop_tokens = {kStopToken}, .max_sequences = 1 + below(40)};
    int64_t longest = 0;
    for (int64_t count = 1 + below(10); count > 0; --count) {
      prompts.push_back({.tokens = Tokens(1 + below(200)), .max_new_tokens = 1 + below(300)});
      longest =
          std::max(longest, std::ssize(prompts.back().tokens) + prompts.back().max_new_tokens - 1);
    }
    least_bytes = layout.slot_bytes() + ceil_div(longest, kPageTokens) * layout.page_bytes();
    budget_bytes = least_bytes + below(least_bytes << below(6));
  }

  CacheCapacity plan(int64_t bytes) const { return plan_capacity(layout, prompts, options, bytes); }

  CacheLayout layout;
  std::vector<Prompt> prompts;
  SamplingOptions options;
  int64_t least_bytes;
  int64_t budget_bytes;
};

/// Stands in for the model: a token depends only on its sequence and its place in the reply.
int32_t token_at(RandomKey sequence, int64_t index) {
  return static_cast<int32_t>(sequence.with(index).bits() % 250);
}

/// Each sequence has a slot of its own, and writes to a page that no other one holds.
void expect_separate_memory(const std::vector<Sequence*>& step, const CacheCapacity& capacity) {
  std::set<int32_t> slots;
  std::map<int32_t, std::vector<const Sequence*>> holders;
  for (const Sequence* sequence : step) {
    ASSERT_TRUE(sequence->slot >= 0 && sequence->slot < capacity.slots);
    ASSERT_TRUE(slots.insert(sequence->slot).second);
    ASSERT_EQ(std::ssize(sequence->pages), sequence->position() / kPageTokens + 1);
    ASSERT_LE(std::ssize(sequence->pages), capacity.pages_per_sequence);
    for (const int32_t page : sequence->pages) {
      ASSERT_TRUE(page >= 0 && page < capacity.pages);
      holders[page].push_back(sequence);
      ASSERT_EQ(holders[page].front()->job, sequence->job);
    }
  }
  for (const Sequence* sequence : step) {
    ASSERT_EQ(holders[sequence->pages.back()].size(), 1U);
  }
}

/// The sampler's loop, with tokens arriving `steps_ahead` steps late, as they do from a GPU.
void decode(Scheduler& scheduler, const CacheCapacity& capacity, size_t steps_ahead) {
  std::deque<std::vector<std::pair<Sequence*, int32_t>>> in_flight;
  while (!scheduler.finished()) {
    scheduler.admit();
    const std::vector<Sequence*> step = scheduler.plan_step();
    ASSERT_FALSE(step.empty() && in_flight.empty()) << "the scheduler is stuck";
    ASSERT_NO_FATAL_FAILURE(expect_separate_memory(step, capacity));
    if (!step.empty()) {
      in_flight.emplace_back();
      for (Sequence* sequence : step) {
        in_flight.back().emplace_back(sequence, token_at(sequence->random, sequence->issued));
      }
      scheduler.step_launched();
    }
    for (; in_flight.size() > (step.empty() ? 0 : steps_ahead); in_flight.pop_front()) {
      for (const auto& [sequence, token] : in_flight.front()) {
        scheduler.record(*sequence, token, /*logprob=*/0);
      }
    }
  }
}

TEST(Scheduler, EveryReplyIsWholeUnderAnyBudget) {
  int64_t preemptions = 0;
  for (uint32_t seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    const Workload work(seed);
    const CacheCapacity capacity = work.plan(work.budget_bytes);
    Scheduler scheduler(capacity);
    for (int64_t index = 0; index < std::ssize(work.prompts); ++index) {
      scheduler.add(work.prompts[index], work.options, index);
    }
    ASSERT_NO_FATAL_FAILURE(decode(scheduler, capacity, /*steps_ahead=*/seed % 2));
    preemptions += scheduler.preemptions();

    std::vector<Reply> replies;
    for (const auto& [id, job] : scheduler.jobs()) {
      std::ranges::transform(job.members, std::back_inserter(replies), &Sequence::reply);
    }
    ASSERT_EQ(replies.size(), work.prompts.size() * work.options.group_size);
    for (size_t index = 0; index < replies.size(); ++index) {
      const int64_t limit = work.prompts[index / work.options.group_size].max_new_tokens;
      Tokens expected;
      do {
        expected.push_back(
            token_at(RandomKey(work.options.seed).with(index), std::ssize(expected)));
      } while (expected.back() != kStopToken && std::ssize(expected) < limit);
      ASSERT_EQ(replies[index].tokens, expected);
      ASSERT_EQ(replies[index].truncated, expected.back() != kStopToken);
    }
  }
  EXPECT_GT(preemptions, 0);
}

TEST(Scheduler, AGroupSharesItsFullPages) {
  Scheduler scheduler({.slots = 4, .pages = 2 + 4, .pages_per_sequence = 4});
  scheduler.add({.tokens = Tokens(2 * kPageTokens + 10)}, {.max_new_tokens = 5, .group_size = 4},
                0);
  const std::vector<Siblings> admitted = scheduler.admit();
  ASSERT_EQ(admitted.size(), 1U);
  EXPECT_EQ(admitted.front().size(), 4U);
}

TEST(Capacity, StaysWithinTheBudgetAndHoldsTheLongestSequence) {
  for (uint32_t seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    const Workload work(seed);
    for (const int64_t budget : {work.least_bytes, work.budget_bytes}) {
      const CacheCapacity capacity = work.plan(budget);
      ASSERT_LE(capacity.bytes(work.layout), budget);
      ASSERT_TRUE(capacity.slots >= 1 && capacity.slots <= work.options.max_sequences);
      ASSERT_GE(capacity.pages * work.layout.page_bytes(),
                work.least_bytes - work.layout.slot_bytes());
    }
    ASSERT_THROW(work.plan(work.least_bytes - 1), InputError);
  }
}

TEST(Pool, ANumberIsFreeOnceItsLastUserReleasesIt) {
  Pool pool(2);
  const int32_t shared = pool.share(pool.acquire());
  EXPECT_NE(pool.acquire(), shared);
  pool.release(shared);
  EXPECT_THROW(pool.acquire(), c10::Error);
  pool.release(shared);
  EXPECT_THROW(pool.release(shared), c10::Error);
  EXPECT_EQ(pool.acquire(), shared);
}

}  // namespace
}  // namespace inphase
