#pragma once

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <cstdint>
#include <vector>

namespace inphase {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Tokens = std::vector<int32_t>;

/// Code under `if constexpr (kCudaBuilt)` may call what only a CUDA build defines.
inline constexpr bool kCudaBuilt = INPHASE_WITH_CUDA != 0;

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// The tensor in at least float32, the precision that reference ops compute in.
inline Tensor widen(const Tensor& tensor) {
  return tensor.to(at::promote_types(tensor.scalar_type(), at::kFloat));
}

}  // namespace inphase
