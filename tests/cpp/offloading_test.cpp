#include "train/offloading.h"

#include <c10/core/AllocatorConfig.h>
#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "checkpoint/model_folder.h"

namespace inphase {
namespace {

class OffloadedGradients : public testing::Test {
 protected:
  OffloadedGradients() {
    offload_gradients(*model, 1);
    for (const Block& block : model->blocks()) {
      std::ranges::copy_if(block.unit(), std::back_inserter(matrices),
                           &Parameter::has_grad_on_host);
    }
  }

  /// Adds 1 to every gradient.
  void backward(GradientTraffic& traffic, bool is_last, bool has_room) const {
    traffic.before_pass();
    for (int64_t place = std::ssize(model->blocks()) - 1; place >= 0; --place) {
      traffic.before_block(place);
      for (Parameter* parameter : model->blocks()[place].unit()) {
        parameter->grad().add_(1);
      }
      traffic.after_block(place, is_last, has_room);
    }
  }

  int64_t on_device() const {
    return std::ranges::count_if(matrices, &Parameter::has_grad_on_device);
  }

  std::unique_ptr<Model> model = ModelFolder(TINY_MODEL, /*random_seed=*/0).load({});
  Unit matrices;
};

TEST_F(OffloadedGradients, OnlyTheLastMicrobatchLeavesThemOnTheDeviceAndNoneIsLost) {
  ASSERT_FALSE(matrices.empty());
  GradientTraffic first_call(model->blocks());
  backward(first_call, /*is_last=*/false, /*has_room=*/true);
  EXPECT_EQ(on_device(), 0);
  backward(first_call, /*is_last=*/true, /*has_room=*/true);
  EXPECT_EQ(on_device(), std::ssize(matrices));
  for (Parameter* matrix : matrices) {
    EXPECT_EQ(matrix->grad_on_host(), nullptr);  // whose values are a microbatch behind
  }

  GradientTraffic second_call(model->blocks());
  EXPECT_EQ(on_device(), 0);
  backward(second_call, /*is_last=*/true, /*has_room=*/false);
  EXPECT_EQ(on_device(), 0);
  for (Parameter* matrix : matrices) {
    EXPECT_TRUE(matrix->grad_on_host()->values.eq(3).all().item<bool>());
    const int64_t elements = c10::multiply_integers(matrix->spec().sections.front().shape);
    EXPECT_NEAR(matrix->grad_norms()[0].item<double>(), 3 * std::sqrt(elements), 1e-2);
  }
}

TEST_F(OffloadedGradients, TheOptimizersShareTakesLargeMatricesOnlyWhenItMust) {
  const auto elements = [](const Parameter* each) { return each->value().numel(); };
  const auto sum = [&](const Unit& unit) {
    return std::transform_reduce(unit.begin(), unit.end(), 0.0, std::plus(), elements);
  };
  const Unit all = smallest_matrices(model->parameters().all(), 1);
  EXPECT_EQ(all.size(), share_of_matrices(model->parameters().all(), 1).size());
  EXPECT_TRUE(smallest_matrices(all, 0).empty());
  const auto largest = static_cast<double>(elements(all.front()));
  for (int percent = 5; percent < 100; percent += 5) {
    const double wanted = percent / 100.0 * sum(all);
    const Unit taken = smallest_matrices(all, percent / 100.0);
    EXPECT_GE(sum(taken), wanted);
    EXPECT_LT(sum(taken) - static_cast<double>(elements(taken.back())), wanted);
    EXPECT_EQ(taken.front() == all.front(), wanted > sum(all) - largest);
  }
}

/// Three weights with 300 bytes of state each. On a CPU, the copies stand in for the GPU's.
class Visits : public testing::Test {
 protected:
  Visits() {
    for (size_t weight = 0; weight < held.size(); ++weight) {
      held[weight] = homes[weight] = at::full({75}, 10.0 * static_cast<double>(weight));
      visiting.add({&held[weight]}, at::kCPU);
    }
  }

  void add_one_to_each() {
    visiting.begin_update();
    for (size_t weight = 0; weight < held.size(); ++weight) {
      visiting.before_updating(weight);
      held[weight].add_(1);
      visiting.after_updating(weight);
    }
    visiting.end_update();
  }

  void expect_values(double added) const {
    for (size_t weight = 0; weight < held.size(); ++weight) {
      EXPECT_TRUE(held[weight].eq(10.0 * static_cast<double>(weight) + added).all().item<bool>());
    }
  }

  std::vector<bool> at_home() const {
    return {held[0].is_same(homes[0]), held[1].is_same(homes[1]), held[2].is_same(homes[2])};
  }

  std::array<Tensor, 3> homes;
  std::array<Tensor, 3> held;
  VisitingState visiting;
};

TEST_F(Visits, AsMuchComesAndStaysAsThereIsRoomAndTimeFor) {
  visiting.fetch_ahead(/*in_use=*/700, /*limit=*/1000, /*spare_traffic=*/1000);
  EXPECT_EQ(visiting.bytes(), 0);
  visiting.fetch_ahead(/*in_use=*/100, /*limit=*/1000, /*spare_traffic=*/200);
  EXPECT_EQ(visiting.bytes(),
            300);  // of the time that it had no room in, only one visitor's counts
  visiting.fetch_ahead(/*in_use=*/400, /*limit=*/1000, /*spare_traffic=*/1000);
  EXPECT_EQ(visiting.bytes(), 600);
  add_one_to_each();
  EXPECT_EQ(at_home(), std::vector({false, false, true}));
  visiting.finish_leaving();
  visiting.start_leaving();
  visiting.make_room(/*in_use=*/900);
  EXPECT_EQ(visiting.bytes(), 600);
  visiting.make_room(/*in_use=*/950);
  EXPECT_EQ(at_home(), std::vector({true, false, true}));
  expect_values(1);
  visiting.finish_leaving();
  EXPECT_EQ(visiting.bytes(), 0);
  EXPECT_EQ(at_home(), std::vector(3, true));
  expect_values(1);
}

TEST_F(Visits, NoOrderOfCallsLosesAnUpdate) {
  std::uniform_int_distribution<int64_t> bytes(0, 1500);
  int updates = 0;
  for (uint32_t seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    visiting.leave();
    EXPECT_EQ(at_home(), std::vector(3, true));
    visiting.fetch_ahead(bytes(random), 1500, bytes(random));
    if (random() % 4 > 0) {  // else the gradient was not finite
      add_one_to_each();
      ++updates;
    }
    for (auto calls = random() % 4; calls > 0; --calls) {
      const auto call = random() % 3;
      call == 0   ? visiting.start_leaving()
      : call == 1 ? visiting.finish_leaving()
                  : visiting.make_room(bytes(random));
      expect_values(updates);
    }
  }
}

TEST(ExpandableSegments, LastOnlyAsLongAsTheyAreNeededAndYieldToTheUsersSettings) {
  using c10::CachingAllocator::AcceleratorAllocatorConfig;
  for (const bool is_configured : {true, false, false}) {
    c10::CachingAllocator::setAllocatorSettings(is_configured ? "max_split_size_mb:64" : "");
    {
      const ExpandableSegments segments;
      EXPECT_EQ(AcceleratorAllocatorConfig::use_expandable_segments(), !is_configured);
    }
    EXPECT_FALSE(AcceleratorAllocatorConfig::use_expandable_segments());
    EXPECT_EQ(AcceleratorAllocatorConfig::last_allocator_settings().empty(), !is_configured);
  }
}

}  // namespace
}  // namespace inphase
