#pragma once

#include "core/types.h"
#include "kernels/adamw_step.h"

namespace inphase::ops {

/// Rounds to bfloat16 with ties away from zero, so that the remainder fits in 16 signed bits. All
/// weights are rounded this way, so engines and exports match the trainer exactly.
Tensor round_weights(const Tensor& master, at::ScalarType dtype);

/// Float32 master weights. A float32 weight is its own master. For a bfloat16 weight, `value` is
/// the rounded master and `low_bits` (int16) is the remainder of its bit pattern. The remainder
/// may be on the host.
struct MasterWeights {
  Tensor value;
  Tensor low_bits;

  Tensor read() const;
  void write(const Tensor& master) const;
};

/// Adam's moments, in float32 or in bfloat16 with stochastic rounding, which is unbiased.
struct Moments {
  Tensor mean;
  Tensor square;
};

/// One AdamW update in place, from a float32 gradient.
void adamw_update(const MasterWeights& weights, const Moments& moments, const Tensor& grad,
                  const kernels::AdamWStep& step);

namespace cuda {
void adamw_update(const MasterWeights& weights, const Moments& moments, const Tensor& grad,
                  const kernels::AdamWStep& step);
}  // namespace cuda

}  // namespace inphase::ops
