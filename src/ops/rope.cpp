#include "ops/rope.h"

#include "core/autograd.h"

namespace inphase::ops {

RopeRotation RopeRotation::reversed() const {
  RopeRotation back = *this;
  back.direction_ = -direction_;
  return back;
}

Tensor RopeRotation::without_grad(const Tensor& x, bool interleaved) const {
  const int64_t pairs = frequencies_.size(0);
  if constexpr (kCudaBuilt) {
    if (x.is_cuda() && x.scalar_type() == at::kBFloat16 && x.size(-1) % 8 == 0 && pairs % 8 == 0) {
      return on_kernel(x, interleaved);
    }
  }
  Tensor angles = at::outer(positions_.to(at::kFloat), frequencies_);
  if (x.dim() == 3) {
    angles = angles.unsqueeze(1);
  }
  const Tensor cos = angles.cos() * magnitude_;
  const Tensor sin = angles.sin() * (magnitude_ * direction_);
  Tensor rotated = x.clone(at::MemoryFormat::Contiguous);
  if (interleaved) {
    const Tensor last = rotated.slice(-1, -2 * pairs);
    const Tensor wide = last.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true).contiguous();
    at::view_as_complex(wide.unflatten(-1, {pairs, 2})).mul_(at::complex(cos, sin));
    last.copy_(wide);
    return rotated;
  }
  const Tensors parts = rotated.slice(-1, 0, 2 * pairs).chunk(2, -1);
  const Tensor low = parts[0] * cos - parts[1] * sin;
  parts[1].copy_(parts[1] * cos + parts[0] * sin);
  parts[0].copy_(low);
  return rotated;
}

Tensor RopeRotation::rotate(const Tensor& x, bool interleaved) const {
  Tensor rotated = without_grad(x.detach(), interleaved);
  if (needs_backward({x})) {
    record_backward("RopeRotation", {x}, {rotated},
                    [back = reversed(), interleaved](const Tensors& grads) {
                      return Tensors{back.without_grad(grads[0], interleaved)};
                    });
  }
  return rotated;
}

}  // namespace inphase::ops
