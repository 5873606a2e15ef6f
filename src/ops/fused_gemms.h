#pragma once

#include "ops/logits.h"
#include "ops/numerics.h"

// x * weight' with a fused element-wise epilogue. On Hopper each is one kernel, except in exact
// mode. None is differentiable.
namespace inphase::ops {

struct LogitGrads {
  Tensor values;
  LogitGradScales logit_grads;  // its scores hold only the log-probabilities and the entropy
};

/// The GEMM followed by `score_and_write_logit_grads`.
LogitGrads project_to_logit_grads(const Tensor& x, const Tensor& weight, const Tensor& targets,
                                  Distribution distribution, Numerics numerics);

struct SwigluResult {
  Tensor gate_up;  // undefined without `keep_gate_up`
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

/// The gradient of `gate_up`, from that of the product of its SwiGLU with `down`.
Tensor project_back_through_swiglu(const Tensor& d_out, const Tensor& down, const Tensor& gate_up);
}  // namespace cuda

}  // namespace inphase::ops
