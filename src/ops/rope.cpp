#include "ops/rope.h"

#include "core/autograd.h"

namespace inphase::ops {

RopeRotation::RopeRotation(const Tensor& positions, const Tensor& frequencies, float magnitude) {
  const Tensor angles = at::outer(positions.to(at::kFloat), frequencies);
  factors_ = at::complex(angles.cos() * magnitude, angles.sin() * magnitude);
}

RopeRotation RopeRotation::reversed() const {
  RopeRotation back = *this;
  back.factors_ = factors_.conj_physical();
  return back;
}

Tensor RopeRotation::of_last_pairs(const Tensor& x) const {
  const int64_t pairs = factors_.size(1);
  Tensor rotated = x.detach().clone(at::MemoryFormat::Contiguous);
  const Tensor last = rotated.narrow(-1, x.size(-1) - 2 * pairs, 2 * pairs);
  const Tensor wide = last.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true).contiguous();
  at::view_as_complex(wide.unflatten(-1, {pairs, 2})).mul_(factors_for(x));
  last.copy_(wide);
  if (needs_backward({x})) {
    record_backward("RopeRotation", {x}, {rotated}, [self = *this](const Tensors& grads) {
      return Tensors{self.reversed().of_last_pairs(grads[0])};
    });
  }
  return rotated;
}

Tensor RopeRotation::of_first_halves(const Tensor& x) const {
  const int64_t pairs = factors_.size(1);
  const Tensors parts = x.split_with_sizes({pairs, pairs, x.size(-1) - 2 * pairs}, -1);
  const Tensor cos = at::real(factors_for(x));
  const Tensor sin = at::imag(factors_for(x));
  const auto dtype = x.scalar_type();
  return at::cat({(parts[0] * cos - parts[1] * sin).to(dtype),
                  (parts[1] * cos + parts[0] * sin).to(dtype), parts[2]},
                 -1);
}

}  // namespace inphase::ops
