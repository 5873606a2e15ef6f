// Loads a Hugging Face model folder, takes a few training steps on one sequence and samples from
// the updated weights, with no Python. Usage: train_step MODEL_FOLDER [cpu|cuda]

#include <iostream>

#include "checkpoint/model_folder.h"
#include "core/device.h"
#include "rl/losses.h"
#include "sample/sampler.h"
#include "train/optimizer.h"
#include "train/passes.h"

namespace {

void train(const char* folder, const char* device_name) {
  using namespace inphase;
  const at::Device device = parse_device(device_name);
  const auto model = ModelFolder(folder).load(
      {.device = device, .dtype = device.is_cuda() ? at::kBFloat16 : at::kFloat});
  Optimizer optimizer(model->parameters(), {.clip_grad = 1.0});

  const std::vector<Example> examples = {{.tokens = {1, 2, 3, 4, 5, 6, 7, 8}}};
  const std::vector<Microbatch> microbatches = pack(*model, examples, /*max_rows=*/4096);
  const Tensor weights = upload(loss_weights(examples, LossMean::kToken), device);
  for (int step = 1; step <= 3; ++step) {
    MetricSums sums;
    accumulate_gradients(*model, microbatches, {}, SupervisedLoss(weights, sums), Recompute::kNone);
    const UpdateReport report = optimizer.update(/*lr=*/1e-4);
    std::cout << "step " << step << " loss " << sums.read().at("train/loss") << " gradient norm "
              << report.grad_norm << "\n";
  }

  const auto replies = Sampler(*model).generate({{.tokens = {1, 2, 3}}}, {.max_new_tokens = 5});
  std::cout << "sampled " << at::ArrayRef(replies.front().tokens) << "\n";
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) {
    std::cerr << "usage: train_step MODEL_FOLDER [cpu|cuda]\n";
    return 2;
  }
  try {
    train(argv[1], argc > 2 ? argv[2] : "cpu");
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
  return 0;
}
