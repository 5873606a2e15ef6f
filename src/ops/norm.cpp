#include "ops/norm.h"

#include "ops/cpu/ops.h"
#include "ops/dispatch.h"

namespace inphase::ops {

Tensor reference::rms_norm(const Tensor& x, const Tensor& weight, NormOptions options) {
  const Tensor wide = widen(x);
  const Tensor scale = at::rsqrt((wide * wide).mean(-1, /*keepdim=*/true) + options.eps);
  return wide * scale * (weight + options.weight_offset);
}

NormResult rms_norm(const Tensor& x, const Tensor& weight, NormOptions options) {
  if constexpr (kCudaBuilt) {
    if (use_kernel("RMSNorm", x, norm_has_kernels(x.size(1) / options.groups),
                   "a width of at most 8192 that is a multiple of 8")) {
      return cuda::rms_norm(x, weight, options);
    }
  }
  if (options.groups > 1) {
    const Tensor by_group = reference::rms_norm(x.unflatten(1, {options.groups, -1}),
                                                weight.view({options.groups, -1}), options);
    return {by_group.flatten(1).to(x.scalar_type()), x};
  }
  if (cpu::takes(x)) {
    return {cpu::rms_norm(x, weight, options).to(x.scalar_type()), x};
  }
  return {reference::rms_norm(x, weight, options).to(x.scalar_type()), x};
}

}  // namespace inphase::ops
