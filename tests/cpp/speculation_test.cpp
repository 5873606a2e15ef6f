#include <gtest/gtest.h>

#include "sample/drafts.h"
#include "sample/governor.h"

namespace inphase {
namespace {

TEST(Lookup, FollowsTheLongestAndThenTheLatestMatch) {
  EXPECT_EQ(look_up_draft({1, 2, 3, 4, 5, 9, 2, 3, 6, 7, 1, 2, 3}, 2), (Tokens{4, 5}));
  EXPECT_EQ(look_up_draft({2, 3, 4, 2, 3, 6, 7, 2, 3}, 2), (Tokens{6, 7}));
  EXPECT_EQ(look_up_draft({8, 1, 2, 1, 2}, 5), (Tokens{1, 2, 1, 2, 1}));
  EXPECT_EQ(look_up_draft({3, 4, 5, 3}, 2), Tokens());
  EXPECT_EQ(look_up_draft({3}, 2), Tokens());
}

/// Speculation gives two tokens a step, in a time that grows with the batch.
int64_t speculative_steps(Governor& governor, int64_t rows, int64_t steps) {
  int64_t count = 0;
  for (int64_t step = 0; step < steps; ++step) {
    const bool speculates = governor.should_speculate(rows);
    governor.note(rows, speculates ? 2 * rows : rows,
                  speculates ? 1 + static_cast<double>(rows) / 10 : 1);
    count += speculates ? 1 : 0;
  }
  return count;
}

TEST(Governor, KeepsToTheFasterKindAtEachSizeAndTriesAgainLater) {
  Governor governor;
  EXPECT_EQ(speculative_steps(governor, 4, 1000), 1000 - Governor::kTrialSteps);
  EXPECT_EQ(speculative_steps(governor, 32, 1000), Governor::kTrialSteps);
  EXPECT_EQ(speculative_steps(governor, 32, Governor::kPeriod), Governor::kTrialSteps);
  EXPECT_FALSE(governor.should_speculate(32));
  governor.judge({.method = Speculation::Method::kLookup});
  EXPECT_TRUE(governor.should_speculate(32));
}

TEST(Governor, IsNotMisledByCapturesAndStopsOnceGuessesFail) {
  Governor governor;
  for (int64_t step = 0; step < 2 * Governor::kTrialSteps; ++step) {
    const bool speculates = governor.should_speculate(1);
    const double seconds = speculates ? 1.5 : 1;
    governor.note(1, speculates ? 2 : 1, step == 0 || step == 5 ? 100 : seconds);
  }
  int64_t failures = 0;
  for (; governor.should_speculate(1); ++failures) {
    governor.note(1, 1, 1.5);
  }
  EXPECT_EQ(failures, Governor::kTrialSteps);
}

}  // namespace
}  // namespace inphase
