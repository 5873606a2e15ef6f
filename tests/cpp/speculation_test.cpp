#include <gtest/gtest.h>

#include <random>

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
  count_ngrams({job.members.data()});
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

TEST(Drafts, LongTextsAreCountedOverSeveralSteps) {
  Scheduler scheduler({});
  Tokens sibling(5000);
  Tokens earlier(5000);
  std::iota(sibling.begin(), sibling.end(), 10'000);
  std::iota(earlier.begin(), earlier.end(), 20'000);
  Job& job = job_with(scheduler, {5}, sibling, earlier);
  const auto ngrams = [&] { return job.ngrams.value_or(NgramIndex()); };
  EXPECT_EQ(ngrams().guess({24'000, 24'001}, 1), Tokens());
  for (int step = 0; step < 10; ++step) {
    count_ngrams({job.members.data()});
  }
  for (const Tokens& text : {sibling, earlier}) {
    EXPECT_EQ(ngrams().guess({1, 2, text[0]}, 4999), Tokens(text.begin() + 1, text.end()));
  }
}

TEST(Drafts, AreScoredDuringPlainSteps) {
  Scheduler scheduler({});
  Sequence& sequence = job_with(scheduler, {5}, {}, {}).members[0];
  const auto rate_after = [&](int32_t period) {
    for (int32_t step = 0; step < 1000; ++step) {
      sequence.reply.tokens.push_back(period + step % period);
      rehearse_drafts({&sequence}, 3);
    }
    return sequence.hits.rate(0.75);
  };
  EXPECT_NEAR(rate_after(7), 0.75, 0.01);  // a step of three guesses gives four tokens
  EXPECT_NEAR(rate_after(1000), 0.75 * 32 / (32 + 128), 0.01);
}

/// Sampling in which a plain step takes a second, and guesses are right at a given rate.
class TunedSampling {
 public:
  explicit TunedSampling(Speculation::Method method, unsigned seed = 0)
      : method_(method), random_(seed) {
    tuner_.judge({.method = method});
  }

  /// Returns the speed-up over plain steps. The last sequence has its own rate.
  double run(size_t rows, double cost, double rate, double last_rate, int64_t steps = 10'000) {
    std::vector<Sequence> members(rows, Sequence{nullptr, 0, RandomKey(0)});
    std::vector<Sequence*> sequences(rows);
    std::ranges::transform(members, sequences.begin(), [](Sequence& own) { return &own; });
    double seconds = 0;
    double tokens = 0;
    for (int64_t step = 0; step < steps; ++step) {
      const bool speculates = tuner_.should_speculate(sequences);
      for (Sequence& member : members) {
        if (speculates || method_ == Speculation::Method::kLookup) {
          member.hits.note(
              std::bernoulli_distribution(&member == &members.back() ? last_rate : rate)(random_));
        }
      }
      const double capture = speculates && !std::exchange(has_captured_, true) ? 20 : 0;
      tuner_.note(sequences, speculates, capture + (speculates ? cost : 1));
      seconds += capture + (speculates ? cost : 1);
      tokens += speculates ? 1 / (1 - last_rate) : 1;
    }
    return tokens / seconds;
  }

 private:
  Speculation::Method method_;
  SpeculationTuner tuner_;
  std::mt19937 random_;
  bool has_captured_ = false;
};

TEST(SpeculationTuner, LosesUnderTwoPerCentAndGetsMostOfTheGain) {
  for (const auto method : {Speculation::Method::kLookup, Speculation::Method::kMtp}) {
    for (const size_t rows : {1, 4, 64}) {
      for (const double cost : {1.05, 1.3, 2.0, 3.0}) {
        for (const double rate : {0.0, 0.1, 0.3, 0.5, 0.7}) {
          SCOPED_TRACE(c10::str(rows, " rows, cost ", cost, ", rate ", rate));
          const double always = 1 / (1 - rate) / cost;
          const double chosen = TunedSampling(method).run(rows, cost, rate, rate);
          EXPECT_GT(chosen, 0.98);
          EXPECT_GT(chosen, always > 1.5 ? 0.9 * always : 0);
        }
      }
    }
  }
}

TEST(SpeculationTuner, FollowsTheSlowestReplyAndChangesInTheText) {
  TunedSampling sampling(Speculation::Method::kLookup);
  EXPECT_EQ(sampling.run(4, 1.2, 0, 0, 500), 1);
  EXPECT_GT(sampling.run(4, 1.2, 0.6, 0.6, 500), 1.7);
  EXPECT_GT(sampling.run(4, 1.5, 0.7, 0), 0.98);
}

}  // namespace
}  // namespace inphase
