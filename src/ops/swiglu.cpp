#include "ops/swiglu.h"

#include "ops/cpu/ops.h"
#include "ops/dispatch.h"

namespace inphase::ops {
namespace {

[[maybe_unused]] bool use_swiglu_kernel(const Tensor& gate_up) {
  return use_kernel("SwiGLU", gate_up, gate_up.size(1) % 16 == 0, "a multiple of 8 as its width");
}

}  // namespace

Tensor swiglu(const Tensor& gate_up) {
  if constexpr (kCudaBuilt) {
    if (use_swiglu_kernel(gate_up)) {
      return cuda::swiglu(gate_up);
    }
  }
  if (cpu::takes(gate_up)) {
    return cpu::swiglu(gate_up);
  }
  const Tensors halves = widen(gate_up).chunk(2, 1);
  return (at::silu(halves[0]) * halves[1]).to(gate_up.scalar_type());
}

Tensor scaled_swiglu(const Tensor& gate_up, const Tensor& factors, float limit) {
  if constexpr (kCudaBuilt) {
    if (use_swiglu_kernel(gate_up)) {
      return cuda::scaled_swiglu(gate_up, factors, limit);
    }
  }
  const Tensors halves = widen(gate_up).chunk(2, 1);
  const Tensor gate = limit == kNoLimit ? halves[0] : halves[0].clamp_max(limit);
  const Tensor up = limit == kNoLimit ? halves[1] : halves[1].clamp(-limit, limit);
  const Tensor opened = cpu::takes(gate_up) && gate_up.size(0) > 0
                            ? cpu::gated(up, gate, cpu::Activation::kSilu)
                            : at::silu(gate) * up;
  return (factors.defined() ? opened * factors.unsqueeze(1) : opened).to(gate_up.scalar_type());
}

}  // namespace inphase::ops
