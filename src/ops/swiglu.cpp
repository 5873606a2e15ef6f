#include "ops/swiglu.h"

#include "ops/cpu/ops.h"
#include "ops/dispatch.h"

namespace inphase::ops {

Tensor swiglu(const Tensor& gate_up) {
  if constexpr (kCudaBuilt) {
    if (use_kernel("SwiGLU", gate_up, gate_up.size(1) % 16 == 0, "a multiple of 8 as its width")) {
      return cuda::swiglu(gate_up);
    }
  }
  if (cpu::takes(gate_up)) {
    return cpu::swiglu(gate_up);
  }
  const Tensors halves = widen(gate_up).chunk(2, 1);
  return (at::silu(halves[0]) * halves[1]).to(gate_up.scalar_type());
}

}  // namespace inphase::ops
