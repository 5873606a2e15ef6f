#pragma once

#include "ops/logits.h"
#include "ops/numerics.h"

// x * weight', with the element-wise op after it. On Hopper each is one kernel, unless the numerics
// are exact. Neither records a gradient.
namespace inphase::ops {

struct LogitGrads {
  Tensor values;
  LogitGradScales logit_grads;  // of the scores, only the log-probabilities and the entropy
};

/// `replace_logits_by_grads` of the GEMM's result.
LogitGrads project_to_logit_grads(const Tensor& x, const Tensor& weight, const Tensor& targets,
                                  Distribution distribution, Numerics numerics);

struct SwigluResult {
  Tensor gate_up;  // if it was to be kept
  Tensor result;
};

/// Whether to call `cuda::project_swiglu`.
bool fuses_swiglu(const Tensor& x, const Tensor& weight, Numerics numerics);

namespace cuda {
bool has_fused_gemms();
bool swiglu_fills_the_card(const Tensor& x, const Tensor& weight);
LogitGrads project_to_logit_grads(const Tensor& x, const Tensor& weight, const Tensor& targets,
                                  Distribution distribution);
SwigluResult project_swiglu(const Tensor& x, const Tensor& weight, bool keep_gate_up);
}  // namespace cuda

}  // namespace inphase::ops
