#pragma once

#include <cuda_bf16.h>
#include <cuda_runtime_api.h>

#include <cstdint>

// Launchers take pointers, sizes and a stream, and throw std::runtime_error if a launch fails.
// Rows of bfloat16 start on 16-byte boundaries.
namespace inphase::kernels {

using Bf16 = __nv_bfloat16;

/// Rows of adjacent elements, `stride` elements apart.
template <typename T>
struct Rows {
  T* data = nullptr;
  int64_t stride = 0;

  __host__ __device__ T* row(int64_t index) const { return data + index * stride; }
};

using Input = Rows<const Bf16>;
using Output = Rows<Bf16>;

/// Of the current device.
int multiprocessor_count();

/// Whether to use Hopper's instructions and its large shared memory. Setting
/// INPHASE_PORTABLE_KERNELS makes a Hopper card run what every other card does.
bool use_hopper_kernels();

}  // namespace inphase::kernels
