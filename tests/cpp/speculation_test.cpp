#include <gtest/gtest.h>

#include "sample/drafts.h"
#include "sample/scheduler.h"
#include "sample/speculation_tuner.h"

namespace inphase {
namespace {

Tokens guess_from_itself(const Tokens& text, int64_t count) {
  NgramIndex index;
  index.add(text);
  return index.guess(text, count);
}

TEST(Ngrams, FollowTheLongestContextThenTheMajorityThenTheLatest) {
  EXPECT_EQ(guess_from_itself({0, 1, 2, 3, 4, 5, 9, 2, 3, 6, 7, 0, 1, 2, 3}, 2), (Tokens{4, 5}));
  EXPECT_EQ(guess_from_itself({2, 3, 4, 10, 2, 3, 4, 11, 2, 3, 6, 12, 2, 3}, 1), Tokens{4});
  EXPECT_EQ(guess_from_itself({2, 3, 4, 2, 3, 6, 7, 2, 3}, 2), (Tokens{6, 7}));
  EXPECT_EQ(guess_from_itself({8, 1, 2, 1, 2}, 5), (Tokens{1, 2, 1, 2, 1}));
  EXPECT_EQ(guess_from_itself({3, 4, 5, 3}, 2), Tokens());
  EXPECT_EQ(guess_from_itself({3}, 2), Tokens());
}

/// A job of two replies to the prompt {1, 2}, which have come this far.
Job& job_with(Scheduler& scheduler, const Tokens& own, const Tokens& sibling,
              const Tokens& earlier) {
  Job& job = scheduler.add(
      {.tokens = {1, 2},
       .begun = {{.tokens = own}, {.tokens = sibling}},
       .earlier = std::make_shared<EarlierReplies>(EarlierReplies{.tokens = {earlier}})},
      {.group_size = 2}, 0);
  count_ngrams(job);
  return job;
}

TEST(Drafts, ComeFromSiblingsAndFromEarlierReplies) {
  Scheduler scheduler({});
  const auto draft = [&](const Tokens& own) {
    return look_up_draft(job_with(scheduler, own, {5, 6, 7, 8}, {9, 10, 11}).members[0], 3, false);
  };
  EXPECT_EQ(draft({4, 5, 6}), (Tokens{7, 8}));
  EXPECT_EQ(draft({9}), (Tokens{10, 11}));
  EXPECT_EQ(draft({12}), Tokens());
}

TEST(Drafts, OverruleTheHeadOnlyAfterALongMatch) {
  Scheduler scheduler({});
  Tokens sibling(20);
  std::iota(sibling.begin(), sibling.end(), 100);
  const auto draft = [&](int64_t first) {
    const Tokens own(sibling.begin() + first, sibling.end() - 2);
    return look_up_draft(job_with(scheduler, own, sibling, {}).members[0], 3, true);
  };
  EXPECT_EQ(draft(2), (Tokens{118, 119, kLeftToHead}));
  EXPECT_EQ(draft(3), Tokens(3, kLeftToHead));
}

/// Speculation gives two tokens a step, in a time that grows with the batch.
int64_t speculative_steps(SpeculationTuner& tuner, int64_t rows, int64_t steps) {
  int64_t count = 0;
  for (int64_t step = 0; step < steps; ++step) {
    const bool speculates = tuner.should_speculate(rows);
    tuner.note(rows, speculates ? 2 * rows : rows,
               speculates ? 1 + static_cast<double>(rows) / 10 : 1);
    count += speculates ? 1 : 0;
  }
  return count;
}

TEST(SpeculationTuner, KeepsToTheFasterKindAtEachSizeAndTriesAgainLater) {
  SpeculationTuner tuner;
  EXPECT_EQ(speculative_steps(tuner, 4, 1000), 1000 - SpeculationTuner::kTrialSteps);
  EXPECT_EQ(speculative_steps(tuner, 32, 1000), SpeculationTuner::kTrialSteps);
  EXPECT_EQ(speculative_steps(tuner, 32, SpeculationTuner::kPeriod), SpeculationTuner::kTrialSteps);
  EXPECT_FALSE(tuner.should_speculate(32));
  tuner.judge({.method = Speculation::Method::kLookup});
  EXPECT_TRUE(tuner.should_speculate(32));
}

TEST(SpeculationTuner, IsNotMisledByCapturesAndStopsOnceGuessesFail) {
  SpeculationTuner tuner;
  for (int64_t step = 0; step < 2 * SpeculationTuner::kTrialSteps; ++step) {
    const bool speculates = tuner.should_speculate(1);
    const double seconds = speculates ? 1.5 : 1;
    tuner.note(1, speculates ? 2 : 1, step == 0 || step == 5 ? 100 : seconds);
  }
  int64_t failures = 0;
  for (; tuner.should_speculate(1); ++failures) {
    tuner.note(1, 1, 1.5);
  }
  EXPECT_EQ(failures, SpeculationTuner::kTrialSteps);
}

}  // namespace
}  // namespace inphase
