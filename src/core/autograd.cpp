#include "core/autograd.h"

#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>
#include <type_traits>

namespace inphase {
namespace {

class LambdaNode : public torch::autograd::Node {
 public:
  LambdaNode(const char* name, Backward backward) : name_(name), backward_(std::move(backward)) {}

  std::string name() const override { return name_; }

  void release_variables() override { backward_ = nullptr; }

 protected:
  Tensors apply(Tensors&& grads) override {
    TORCH_CHECK(backward_, name_, ": backward ran a second time without retain_graph");
    const at::NoGradGuard first_order_only;
    return backward_(grads);
  }

 private:
  const char* name_;
  Backward backward_;
};

// Torch 2.11 holds a node by std::shared_ptr, and later releases by c10::intrusive_ptr.
template <typename Node = LambdaNode>
auto make_node(const char* name, Backward backward) {
  if constexpr (std::is_base_of_v<c10::intrusive_ptr_target, Node>) {
    return c10::make_intrusive<Node>(name, std::move(backward));
  } else {
    return std::make_shared<Node>(name, std::move(backward));
  }
}

}  // namespace

bool needs_backward(at::TensorList inputs) {
  return at::GradMode::is_enabled() &&
         std::any_of(inputs.begin(), inputs.end(),
                     [](const Tensor& input) { return input.defined() && input.requires_grad(); });
}

void record_backward(const char* name, at::TensorList inputs, at::TensorList outputs,
                     Backward backward) {
  const auto node = make_node(name, std::move(backward));
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  for (const Tensor& output : outputs) {
    torch::autograd::set_history(output, node);
  }
}

Tensor as_leaf(const Tensor& tensor) {
  return tensor.detach().requires_grad_();
}

void run_backward(const Tensor& output, const Tensor& grad) {
  torch::autograd::backward({output}, {grad});
}

}  // namespace inphase
