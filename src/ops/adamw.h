#pragma once

#include "core/types.h"
#include "kernels/adamw_step.h"

namespace inphase::ops {

/// Wherever weights become bfloat16, ties round away from zero. Then the remainder fits in 16
/// signed bits, and engines and exports have the very values that the trainer computes with.
Tensor round_weights(const Tensor& master, at::ScalarType dtype);

/// Weights with float32 precision. Float32 ones are their own master. A bfloat16 weight is the
/// master rounded, and `low_bits` (int16) is what the rounding left of the master's bits.
struct MasterWeights {
  Tensor value;
  Tensor low_bits;

  Tensor read() const;
  void write(const Tensor& master) const;
};

/// Float32, or bfloat16 with stochastic rounding, which keeps small changes on average.
struct Moments {
  Tensor mean;
  Tensor square;
};

/// One AdamW update in place, from a float32 gradient.
void adamw_update(const MasterWeights& weights, const Moments& moments, const Tensor& grad,
                  const kernels::AdamWStep& step);

namespace cuda {
/// For moments: in the host's memory, which the kernel then reads and writes over the bus.
Tensor zeros_on_host(at::IntArrayRef shape, at::ScalarType dtype);
void adamw_update(const MasterWeights& weights, const Moments& moments, const Tensor& grad,
                  const kernels::AdamWStep& step);
}  // namespace cuda

}  // namespace inphase::ops
