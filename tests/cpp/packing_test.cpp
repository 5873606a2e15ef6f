#include "train/packing.h"

#include <gtest/gtest.h>

#include <random>

#include "checkpoint/model_folder.h"
#include "core/error.h"

namespace inphase {
namespace {

/// For each target of a step, in order: all the tokens before it, and then the target.
using Predictions = std::vector<Tokens>;

Predictions wanted_by(const std::vector<Example>& examples) {
  Predictions predictions;
  for (const Example& example : examples) {
    for (auto index = 1; index < std::ssize(example.tokens); ++index) {
      if (example.loss_mask.empty() || example.loss_mask[index] != 0) {
        predictions.emplace_back(example.tokens.begin(), example.tokens.begin() + index + 1);
      }
    }
  }
  return predictions;
}

/// The tokens that attention lets `row` see.
Tokens context_of(const ops::Batch& batch, int64_t row) {
  const std::vector<int32_t>& starts = batch.segments.boundaries;
  const int64_t segment = std::ranges::upper_bound(starts, row) - starts.begin() - 1;
  const int64_t length = batch.positions[row].item<int32_t>() + 1;
  const Tensor seen =
      batch.key_rows.defined()
          ? batch.tokens.index_select(
                0, batch.key_rows.indices().narrow(0, batch.keys.boundaries[segment], length))
          : batch.tokens.narrow(0, starts[segment], length);
  return {seen.data_ptr<int32_t>(), seen.data_ptr<int32_t>() + length};
}

Predictions made_by(const std::vector<Microbatch>& microbatches) {
  Predictions predictions;
  for (const Microbatch& microbatch : microbatches) {
    EXPECT_EQ(microbatch.first_target, std::ssize(predictions));
    const Tensor rows = microbatch.select_target_rows(at::arange(microbatch.batch.segments.rows()));
    for (int64_t target = 0; target < microbatch.targets.size(0); ++target) {
      predictions.push_back(context_of(microbatch.batch, rows[target].item<int64_t>()));
      predictions.back().push_back(microbatch.targets[target].item<int32_t>());
    }
  }
  return predictions;
}

/// Groups that share a prompt, with masks that may leave out anything.
std::vector<Example> random_examples(uint32_t seed) {
  std::mt19937 random(seed);
  const auto below = [&](int32_t bound) { return static_cast<int32_t>(random() % bound); };
  std::vector<Example> examples;
  for (int group = 0; group < 4; ++group) {
    Tokens prompt(1 + below(8));
    std::ranges::generate(prompt, [&] { return below(64); });
    for (int members = 1 + below(4); members > 0; --members) {
      Example example = {.tokens = prompt, .shared_tokens = std::ssize(prompt) - below(2)};
      std::generate_n(std::back_inserter(example.tokens), below(8), [&] { return below(64); });
      if (below(2) == 0) {
        example.loss_mask.resize(example.tokens.size());
        std::ranges::generate(example.loss_mask, [&] { return below(2); });
      }
      examples.push_back(std::move(example));
    }
  }
  return examples;
}

class Packing : public testing::Test {
 protected:
  std::vector<int64_t> row_counts(const std::vector<Example>& examples, int64_t max_rows) const {
    std::vector<int64_t> counts;
    for (const Microbatch& microbatch : pack(*model, examples, max_rows)) {
      counts.push_back(microbatch.batch.segments.rows());
    }
    return counts;
  }

  std::unique_ptr<Model> model = ModelFolder(TINY_MODEL, /*random_seed=*/0).declare();
};

TEST_F(Packing, EachTargetIsPredictedOnceFromItsOwnPastWithinTheBudget) {
  for (uint32_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    const std::vector<Example> examples = random_examples(seed);
    const int64_t max_rows = 1 + seed % 50;
    const std::vector<Microbatch> microbatches = pack(*model, examples, max_rows);
    ASSERT_EQ(made_by(microbatches), wanted_by(examples));
    for (const Microbatch& microbatch : microbatches) {
      const ops::Segments& segments = microbatch.batch.segments;
      ASSERT_TRUE(segments.rows() <= max_rows || segments.count() == 1);
    }
  }
}

TEST_F(Packing, ASharedPromptTakesItsRowsOnceInEachMicrobatch) {
  const std::vector<Example> group(3, {.tokens = {1, 2, 3, 4, 5, 6, 7}, .shared_tokens = 4});
  EXPECT_EQ(row_counts(group, 10), (std::vector<int64_t>{4 + 2 + 2 + 2}));
  EXPECT_EQ(row_counts(group, 9), (std::vector<int64_t>{4 + 2 + 2, 4 + 2}));
}

/// `count` replies of `reply` tokens to a prompt of `prompt` tokens that are all `token`.
void add_group(std::vector<Example>& examples, int32_t token, int64_t prompt, int64_t reply,
               int64_t count) {
  examples.insert(examples.end(), count,
                  {.tokens = Tokens(prompt + reply + 1, token), .shared_tokens = prompt});
}

TEST_F(Packing, AGroupIsKeptWholeWhereThatSavesWork) {
  const auto rows_with_prompts_of = [&](int64_t prompt) {
    std::vector<Example> examples;
    for (const int32_t token : {1, 2, 3}) {
      add_group(examples, token, prompt, (2400 - prompt) / 4, 4);
    }
    return row_counts(examples, 4000);
  };
  EXPECT_EQ(rows_with_prompts_of(800), (std::vector<int64_t>{2400, 2400, 2400}));
  // A short prompt costs less than another microbatch.
  EXPECT_EQ(rows_with_prompts_of(100), (std::vector<int64_t>{3650, 3650}));
}

TEST_F(Packing, NoOtherCutsTakeLessWork) {
  constexpr int64_t kMaxRows = 3000;
  const auto work_of = [](const std::vector<int64_t>& rows) {
    return c10::sum_integers(rows) + 192 * std::ssize(rows);
  };
  for (uint32_t seed = 0; seed < 20; ++seed) {
    std::mt19937 random(seed);
    std::vector<Example> examples;
    for (const int32_t token : {1, 2, 3, 4}) {
      add_group(examples, token, 1 + random() % 1500, 1 + random() % 800, 1 + random() % 3);
    }
    int64_t least = std::numeric_limits<int64_t>::max();
    for (uint32_t cuts = 1; cuts < 1U << examples.size(); cuts += 2) {  // a bit for each start
      std::vector<int64_t> rows;
      for (size_t index = 0; index < examples.size(); ++index) {
        const Example& example = examples[index];
        const bool starts = (cuts >> index & 1) != 0;
        const bool shares = !starts && examples[index - 1].tokens[0] == example.tokens[0];
        (starts ? rows.emplace_back() : rows.back()) +=
            std::ssize(example.tokens) - 1 - (shares ? example.shared_tokens : 0);
      }
      least = std::ranges::max(rows) <= kMaxRows ? std::min(least, work_of(rows)) : least;
    }
    EXPECT_EQ(work_of(row_counts(examples, kMaxRows)), least);
  }
}

TEST_F(Packing, TokensThatPredictNoTargetTakeNoRow) {
  const std::vector<Example> examples = {
      {.tokens = {1, 2, 3, 4, 5}, .loss_mask = {0, 0, 1, 0, 0}},
      {.tokens = {1, 2, 3}, .loss_mask = {1, 0, 0}},
      {.tokens = {1}},
  };
  EXPECT_EQ(row_counts(examples, 100), std::vector<int64_t>{2});
}

TEST_F(Packing, BadExamplesAndBudgetsAreRefused) {
  EXPECT_THROW(row_counts({{.tokens = {1, 2}}}, 0), InputError);
  EXPECT_THROW(row_counts({{.tokens = {1, 64}}}, 8), InputError);
  EXPECT_THROW(row_counts({{.tokens = {1, 2}, .loss_mask = {1}}}, 8), InputError);
}

}  // namespace
}  // namespace inphase
