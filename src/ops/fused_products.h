#pragma once

#include "ops/logits.h"
#include "ops/numerics.h"

// x * weight', with the element-wise op after it. On Hopper each is one kernel, unless the numerics
// are exact. Neither records a gradient.
namespace inphase::ops {

struct SlopedLogits {
  Tensor values;
  Slopes slopes;  // of the scores, only the log-probabilities and the entropy
};

/// `replace_logits_by_slopes` of the product.
SlopedLogits project_to_slopes(const Tensor& x, const Tensor& weight, const Tensor& targets,
                               Distribution distribution, Numerics numerics);

struct GatedProduct {
  Tensor gate_up;  // if it was to be kept
  Tensor result;
};

/// Whether to call `cuda::project_swiglu`.
bool fuses_swiglu(const Tensor& x, const Tensor& weight, Numerics numerics);

namespace cuda {
bool has_fused_products();
bool swiglu_fills_the_card(const Tensor& x, const Tensor& weight);
SlopedLogits project_to_slopes(const Tensor& x, const Tensor& weight, const Tensor& targets,
                               Distribution distribution);
GatedProduct project_swiglu(const Tensor& x, const Tensor& weight, bool keep_product);
}  // namespace cuda

}  // namespace inphase::ops
