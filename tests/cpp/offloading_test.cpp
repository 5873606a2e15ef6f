#include "train/offloading.h"

#include <gtest/gtest.h>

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

}  // namespace
}  // namespace inphase
