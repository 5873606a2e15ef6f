#include "train/passes.h"

#include "core/autograd.h"
#include "core/device.h"
#include "core/error.h"

namespace inphase {
namespace {

/// Decides, block by block, whether there is room to keep the activations.
class ActivationBudget {
 public:
  ActivationBudget(at::Device device, Recompute recompute)
      : device_(device), recompute_(recompute) {
    if (device.is_cuda()) {
      // A margin is left for the gaps between the allocator's blocks.
      const int64_t total = available_bytes(device) + memory_use(device).current;
      capacity_ = total - total / 24;
    }
  }

  /// `reserved` is what the rest of the pass needs, whatever is kept.
  void start_pass(int64_t reserved) {
    reserved_ = reserved;
    largest_block_ = 0;
    room_before_ = room();
  }

  bool keep_next_block() {
    if (recompute_ != Recompute::kWhenMemoryIsShort) {
      return recompute_ == Recompute::kNone;
    }
    const int64_t now = room();
    largest_block_ = std::max(largest_block_, room_before_ - now);
    room_before_ = now;
    // The block itself, and later one recomputed block with its gradients.
    return now > reserved_ + 3 * largest_block_;
  }

 private:
  int64_t room() const {
    return device_.is_cuda() ? capacity_ - memory_use(device_).current : available_bytes(device_);
  }

  at::Device device_;
  Recompute recompute_;
  int64_t capacity_ = 0;
  int64_t reserved_ = 0;
  int64_t largest_block_ = 0;
  int64_t room_before_ = 0;
};

/// A block's input as a leaf, and its output if the graph between them was kept.
struct Visit {
  Tensor input;
  Tensor output;
};

/// From the last block's output to the loss, and back to that output's gradient.
Tensor head_gradient(const Model& model, const Microbatch& microbatch, const Tensor& hidden,
                     ops::Distribution distribution, const TokenLoss& loss) {
  const Tensor input = as_leaf(hidden);
  const Tensor normed = model.final_norm().forward(microbatch.select_target_rows(input)).normed;
  run_backward(normed, model.head().backward(normed, microbatch.targets, distribution, loss,
                                             microbatch.first_target));
  return input.grad();
}

/// Returns the number of blocks that were recomputed.
int64_t forward_and_backward(const Model& model, const Microbatch& microbatch,
                             ops::Distribution distribution, const TokenLoss& loss,
                             ActivationBudget& budget) {
  const ops::Batch& batch = microbatch.batch;
  const std::vector<Block>& blocks = model.blocks();
  Tensor hidden = model.embed(batch.tokens);
  const auto block_inputs = static_cast<int64_t>(hidden.nbytes() * (blocks.size() + 4));
  budget.start_pass(model.head().working_bytes(microbatch.targets.size(0)) + block_inputs);

  std::vector<Visit> visits;
  for (const Block& block : blocks) {
    const bool keep = budget.keep_next_block();
    const Tensor input = as_leaf(hidden);
    const at::AutoGradMode grad_mode(keep);
    hidden = block.forward(input, batch, nullptr);
    visits.push_back({input, keep ? hidden : Tensor()});
  }

  Tensor grad = head_gradient(model, microbatch, hidden, distribution, loss);
  int64_t recomputed = 0;
  for (; !visits.empty(); visits.pop_back()) {
    Visit& visit = visits.back();
    if (!visit.output.defined()) {
      visit.output = blocks[visits.size() - 1].forward(visit.input, batch, nullptr);
      ++recomputed;
    }
    run_backward(visit.output, grad);
    grad = visit.input.grad();
  }
  model.accumulate_embedding_grad(batch.tokens, grad);
  return recomputed;
}

}  // namespace

Tensor score(const Model& model, const std::vector<Microbatch>& microbatches,
             ops::Distribution distribution) {
  distribution.validate();
  Tensors logprobs = {at::empty({0}, at::device(model.device()).dtype(at::kFloat))};
  for (const Microbatch& microbatch : microbatches) {
    const Tensor hidden = microbatch.select_target_rows(model.forward(microbatch.batch, nullptr));
    logprobs.push_back(model.head().score(hidden, microbatch.targets, distribution));
  }
  return at::cat(logprobs);
}

Recompute parse_recompute(const std::string& name) {
  if (name == "auto") {
    return Recompute::kWhenMemoryIsShort;
  }
  require(name == "all" || name == "none", "unknown recompute '", name, "'; use auto, all or none");
  return name == "all" ? Recompute::kAll : Recompute::kNone;
}

double accumulate_gradients(Model& model, const std::vector<Microbatch>& microbatches,
                            ops::Distribution distribution, const TokenLoss& loss,
                            Recompute recompute) {
  const at::AutoGradMode grad_mode(true);
  // The gradients take their memory first, so that the budget sees what is left.
  for (Parameter& parameter : model.parameters()) {
    if (!parameter.is_frozen()) {
      parameter.grad();
    }
  }
  ActivationBudget budget(model.device(), recompute);
  int64_t recomputed = 0;
  for (const Microbatch& microbatch : microbatches) {
    recomputed += forward_and_backward(model, microbatch, distribution, loss, budget);
  }
  const size_t visits = std::max<size_t>(microbatches.size() * model.blocks().size(), 1);
  return static_cast<double>(recomputed) / static_cast<double>(visits);
}

}  // namespace inphase
