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

Tensor scaled_glu(const Tensor& gate_up, const Tensor& factors, Glu glu) {
  if constexpr (kCudaBuilt) {
    if (use_swiglu_kernel(gate_up)) {
      return cuda::scaled_glu(gate_up, factors, glu);
    }
  }
  const Tensor wide = widen(gate_up);
  const Tensors halves =
      glu.interleaved ? wide.unflatten(1, {wide.size(1) / 2, 2}).unbind(2) : wide.chunk(2, 1);
  const bool clamps = glu.limit != kernels::kNoLimit;
  const Tensor gate = clamps ? halves[0].clamp_max(glu.limit) : halves[0];
  Tensor up = clamps ? halves[1].clamp(-glu.limit, glu.limit) : halves[1];
  if (glu.up_offset != 0) {
    up = up + glu.up_offset;
  }
  const bool on_cpu_kernels = cpu::takes(gate_up) && gate_up.size(0) > 0;
  Tensor opened;
  if (glu.slope == 1 && glu.cubic == 0) {
    opened = on_cpu_kernels ? cpu::gated(up, gate, cpu::Activation::kSilu) : at::silu(gate) * up;
  } else {
    const Tensor logits = gate * (gate * gate * glu.cubic + glu.slope);
    opened = on_cpu_kernels ? cpu::gated(gate * up, logits, cpu::Activation::kSigmoid)
                            : logits.sigmoid() * gate * up;
  }
  return (factors.defined() ? opened * factors.unsqueeze(1) : opened).to(gate_up.scalar_type());
}

}  // namespace inphase::ops
