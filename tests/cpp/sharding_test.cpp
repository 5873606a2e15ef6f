#include <gtest/gtest.h>

#include <random>

#include "checkpoint/model_folder.h"

namespace inphase {
namespace {

ParallelLayout random_layout(std::mt19937& random) {
  const auto one_of = [&](const std::vector<int64_t>& sizes) {
    return sizes[random() % sizes.size()];
  };
  ParallelLayout layout = {.dp = one_of({1, 2, 3, 5}),
                           .tp = one_of({1, 2, 4}),
                           .cp = one_of({1, 2}),
                           .pp = one_of({1, 2, 3}),
                           .fsdp = random() % 2 == 0};
  const int64_t ep = one_of({1, 2, 3, 4, 6, 8});
  layout.ep = layout.dp * layout.cp * layout.tp % ep == 0 ? ep : 1;
  return layout;
}

/// For each tensor, a zero for each of its elements.
std::map<std::string, Tensor> counters_for(Model& whole) {
  std::map<std::string, Tensor> counters;
  for (const SectionRef& ref : sections_of(whole.parameters())) {
    counters[ref.section().name] = at::zeros(ref.section().shape);
  }
  return counters;
}

void count_what_it_saves(Model& part, std::map<std::string, Tensor>& counters) {
  std::map<const Parameter*, Tensor> places;
  for (const SectionRef& ref : sections_of(part.parameters())) {
    const Tensor& uses =
        places.emplace(ref.parameter, at::zeros(ref.parameter->owned_shape())).first->second;
    for (const OwnedShard& piece : ref.shards()) {
      EXPECT_EQ(piece.in_whole.area(), piece.in_owned.area()) << ref.section().name;
      EXPECT_EQ(piece.in_owned.of(uses).add_(1).max().item<float>(), 1) << ref.section().name;
      piece.in_whole.of(counters.at(ref.section().name)).add_(ref.is_first_holder() ? 1 : 0);
    }
  }
}

TEST(Sharding, UnderAnyLayoutEachElementIsSavedByOneRankFromAPlaceOfItsOwn) {
  const ModelFolder folder(TINY_EXPERTS, /*random_seed=*/0);
  for (unsigned seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const ParallelLayout layout = random_layout(random);
    const LoraOptions lora = {.rank = seed % 2 == 0 ? 0 : 3, .alpha = 1};
    std::map<std::string, Tensor> counters = counters_for(*folder.declare({.lora = lora}));
    for (int64_t rank = 0; rank < layout.ranks(); ++rank) {
      count_what_it_saves(*folder.declare({.lora = lora, .mesh = Mesh(layout, rank)}), counters);
    }
    for (const auto& [name, counts] : counters) {
      EXPECT_TRUE((counts == 1).all().item<bool>()) << name;
    }
  }
}

}  // namespace
}  // namespace inphase
