#include "ops/adamw.h"

#include <ATen/CPUGeneratorImpl.h>

#include "ops/cpu/ops.h"

namespace inphase::ops {
namespace {

Tensor bits_of(const Tensor& values) {
  return values.to(at::kFloat).contiguous().view(at::kInt);
}

/// The bfloat16 values whose bits are the upper halves of `bits`.
Tensor upper_halves(const Tensor& bits) {
  return at::bitwise_right_shift(bits, 16).to(at::kShort).view(at::kBFloat16);
}

void store_moment(const Tensor& moment, const Tensor& values, at::Generator& generator) {
  if (moment.scalar_type() == at::kBFloat16) {
    const Tensor noise = at::randint(1 << 16, values.sizes(), generator, at::kInt);
    moment.copy_(upper_halves(bits_of(values) + noise));
  }
}

}  // namespace

Tensor round_weights(const Tensor& master, at::ScalarType dtype) {
  const bool narrows = dtype == at::kBFloat16 && master.scalar_type() != dtype;
  return narrows ? upper_halves(bits_of(master) + 0x8000) : master.to(dtype);
}

Tensor MasterWeights::read() const {
  return low_bits.defined() ? (bits_of(value) + low_bits.to(value.device())).view(at::kFloat)
                            : value.to(at::kFloat);
}

void MasterWeights::write(const Tensor& master) const {
  if (master.scalar_type() == at::kBFloat16 || value.scalar_type() != at::kBFloat16) {
    value.copy_(master);
    if (low_bits.defined()) {
      low_bits.zero_();
    }
    return;
  }
  const Tensor nearby = master.to(value.device());
  value.copy_(round_weights(nearby, at::kBFloat16));
  if (low_bits.defined()) {
    low_bits.copy_((bits_of(nearby) - bits_of(value)).to(at::kShort));
  }
}

void adamw_update(const MasterWeights& weights, const Moments& moments, const Tensor& grad,
                  const kernels::AdamWStep& step) {
  if constexpr (kCudaBuilt) {
    if (grad.is_cuda()) {
      cuda::adamw_update(weights, moments, grad, step);
      return;
    }
  }
  // Float32 tensors are updated in place; the others through float32 copies.
  const Tensor master = weights.read();
  const Tensor mean = moments.mean.to(at::kFloat);
  const Tensor square = moments.square.to(at::kFloat);
  cpu::adamw_update(master, mean, square, grad, step);

  weights.write(master);
  at::Generator generator = at::detail::createCPUGenerator(step.rounding_seed);
  store_moment(moments.mean, mean, generator);
  store_moment(moments.square, square, generator);
}

}  // namespace inphase::ops
