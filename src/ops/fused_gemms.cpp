#include "ops/fused_gemms.h"

#include "ops/gemm.h"

namespace inphase::ops {
namespace {

[[maybe_unused]] bool suits_kernels(const Tensor& x, const Tensor& weight, Numerics numerics) {
  return numerics == Numerics::kFast && x.is_cuda() && x.scalar_type() == at::kBFloat16 &&
         x.size(0) > 0 && weight.size(0) % 8 == 0 && weight.size(1) % 8 == 0;
}

}  // namespace

LogitGrads project_to_logit_grads(const Tensor& x, const Tensor& weight, const Tensor& targets,
                                  Distribution distribution, Numerics numerics) {
  if constexpr (kCudaBuilt) {
    if (suits_kernels(x, weight, numerics) && !distribution.is_filtered() &&
        cuda::has_fused_gemms()) {
      return cuda::project_to_logit_grads(x, weight, targets, distribution);
    }
  }
  const Tensor logits = project(x, weight, {}, numerics);
  return {logits, score_and_write_logit_grads(logits, targets, distribution)};
}

bool fuses_swiglu([[maybe_unused]] const Tensor& x, [[maybe_unused]] const Tensor& weight,
                  [[maybe_unused]] Numerics numerics) {
  if constexpr (kCudaBuilt) {
    return suits_kernels(x, weight, numerics) && cuda::has_fused_gemms() &&
           cuda::swiglu_fills_the_card(x, weight);
  }
  return false;
}

}  // namespace inphase::ops
