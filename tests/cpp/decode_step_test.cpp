// A GPU's kind of decode step, which knows nothing on the host, run on a CPU's reference ops.

#include <gtest/gtest.h>

#include "checkpoint/model_folder.h"
#include "rl/policy.h"

namespace inphase {
namespace {

void expect_steps_to_match_one_pass(const std::string& family) {
  const at::NoGradGuard no_grad;
  const Policy policy{ModelFolder(TINY_FAMILY + family, /*random_seed=*/0), {}};
  const Model& model = *policy.model;
  const Cache cache(model.cache_layout(), /*slots=*/3, /*pages=*/7, at::kCPU);
  for (size_t index = 0; index < model.cache_layout().per_token.size(); ++index) {
    cache.per_token(index).fill_(NAN);
  }
  for (size_t index = 0; index < model.cache_layout().per_slot.size(); ++index) {
    const Tensor& slots = cache.per_slot(index);
    slots.fill_(slots.is_floating_point() ? NAN : 7);
  }

  // One sequence starts with a step, and the other after a prefill. The last row is padding.
  constexpr int32_t kPrefilled = 50;
  constexpr int32_t kSteps = 135;
  Tokens text(kPrefilled + kSteps);
  for (int32_t position = 0; position < std::ssize(text); ++position) {
    text[position] = position * position % 89;
  }
  const Tensor expected = model.forward(model.make_batch({{.tokens = text}}), nullptr);
  const Tokens pages = {6, 1, 3, 999, 2, 5, 4, 999, 999, 999, 999, 999};
  model.forward(
      model.make_batch({{.tokens = std::span(text).first(kPrefilled), .slot = 2, .pages = pages}}),
      &cache);
  for (int32_t step = 0; step < kSteps; ++step) {
    const Tensor positions = at::tensor(Tokens{kPrefilled + step, step, -1});
    const Tensor hidden =
        model.forward({.tokens = at::tensor(Tokens{text[kPrefilled + step], text[step], 0}),
                       .positions = positions,
                       .slots = at::tensor(Tokens{2, 1, 3}),
                       .page_table = at::tensor(pages).view({3, -1})},
                      &cache);
    ASSERT_TRUE(hidden.isfinite().all().item<bool>()) << step;
    ASSERT_TRUE(
        hidden.slice(0, 0, 2).allclose(expected.index_select(0, positions.slice(0, 0, 2)), 0, 1e-4))
        << step;
  }
}

TEST(DecodeStep, MatchesOnePassOfDeepSeekV32) {
  expect_steps_to_match_one_pass("deepseek_v32");
}

TEST(DecodeStep, MatchesOnePassOfDeepSeekV4) {
  expect_steps_to_match_one_pass("deepseek_v4");
}

TEST(DecodeStep, MatchesOnePassOfDenseMla) {
  expect_steps_to_match_one_pass("deepseek_v3");
}

TEST(DecodeStep, MatchesOnePassOfLayersThatSharePicks) {
  expect_steps_to_match_one_pass("glm_moe_dsa");
}

TEST(DecodeStep, MatchesOnePassOfNgramsAndBlockSparseAttention) {
  expect_steps_to_match_one_pass("qwen4");
}

}  // namespace
}  // namespace inphase
