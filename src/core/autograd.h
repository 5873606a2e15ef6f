#pragma once

#include <functional>

#include "core/types.h"

namespace inphase {

/// Maps the outputs' gradients to the inputs'. An unused output's gradient is undefined.
using Backward = std::function<Tensors(const Tensors& output_grads)>;

/// Whether grad mode is on and any of these tensors requires a gradient. Some may be undefined.
bool needs_backward(at::TensorList inputs);

/// Makes `backward` the gradient function of `outputs`, which must have none yet. Its captures are
/// freed once it has run. It must capture an output only as `output.detach()`, or the two would
/// keep each other alive.
void record_backward(const char* name, at::TensorList inputs, at::TensorList outputs,
                     Backward backward);

/// The same values as a new leaf that collects a gradient.
Tensor as_leaf(const Tensor& tensor);

/// Runs the graph behind `output`, from its gradient; a scalar needs none.
void run_backward(const Tensor& output, const Tensor& grad = {});

}  // namespace inphase
