// Loads a Hugging Face model folder, takes a few training steps on one sequence and samples from
// the updated weights, with no Python. Usage: train_step MODEL_FOLDER [cpu|cuda]

#include <iostream>

#include "core/device.h"
#include "rl/trainer.h"

namespace {

void train(const char* folder, const char* device_name) {
  using namespace inphase;
  const at::Device device = parse_device(device_name);
  Trainer trainer({
      .model_folder = folder,
      .load = {.device = device, .dtype = device.is_cuda() ? at::kBFloat16 : at::kFloat},
      .microbatch_tokens = 4096,
      .optimizer = {.beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8, .clip_grad = 1.0},
  });

  const std::vector<Example> examples = {{.tokens = {1, 2, 3, 4, 5, 6, 7, 8}}};
  const Tensor weights = upload(loss_weights(examples, LossMean::kToken), device);
  for (int step = 1; step <= 3; ++step) {
    MetricSums sums;
    trainer.forward_backward(trainer.pack(examples), SupervisedLoss(weights, sums));
    const UpdateReport report = trainer.optim_step(/*lr=*/1e-4);
    std::cout << "step " << step << " loss " << sums.read().at("train/loss") << " gradient norm "
              << report.grad_norm << "\n";
  }

  const std::vector<Reply> replies = trainer.sample({{.tokens = {1, 2, 3}}}, {.max_new_tokens = 5});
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
