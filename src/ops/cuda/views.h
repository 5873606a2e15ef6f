#pragma once

#include <c10/cuda/CUDAStream.h>

#include "core/types.h"
#include "kernels/sum_parts.h"

// Tensors as kernels take them.
namespace inphase::ops::cuda {

inline cudaStream_t stream() {
  return c10::cuda::getCurrentCUDAStream();
}

/// Whether each row is dense and starts on a 16-byte boundary.
inline bool has_aligned_rows(const Tensor& tensor) {
  const bool dense_rows = tensor.size(0) == 0 || tensor.select(0, 0).is_contiguous();
  return dense_rows && tensor.stride(0) > 0 && tensor.stride(0) % 8 == 0 &&
         reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

/// The tensor itself if kernels can read it, and otherwise a copy.
inline Tensor with_aligned_rows(const Tensor& tensor) {
  return has_aligned_rows(tensor) ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

/// Null for an undefined tensor, as are the views below.
inline kernels::Output output(const Tensor& tensor) {
  if (!tensor.defined()) {
    return {};
  }
  TORCH_CHECK(tensor.is_cuda() && has_aligned_rows(tensor), "a kernel was given unaligned rows");
  return {reinterpret_cast<kernels::Bf16*>(tensor.data_ptr<at::BFloat16>()), tensor.stride(0)};
}

inline kernels::Input input(const Tensor& tensor) {
  const kernels::Output rows = output(tensor);
  return {rows.data, rows.stride};
}

template <typename T = float>
T* pointer(const Tensor& tensor) {
  if (!tensor.defined()) {
    return nullptr;
  }
  TORCH_CHECK(tensor.is_cuda() && tensor.is_contiguous(), "a kernel was given a strided tensor");
  return tensor.data_ptr<T>();
}

inline int narrow_int(int64_t value) {
  return c10::checked_convert<int>(value, "int");
}

/// Uninitialised, on the device of `like`.
inline Tensor empty(const Tensor& like, at::IntArrayRef shape) {
  return at::empty(shape, like.options());
}
inline Tensor empty(const Tensor& like, at::IntArrayRef shape, at::ScalarType dtype) {
  return at::empty(shape, like.options().dtype(dtype));
}

/// The number of thread blocks that write partial sums of a weight's gradient: at most one wave.
inline int partial_sums(int64_t work_items, int64_t blocks_per_multiprocessor) {
  const int64_t resident = kernels::multiprocessor_count() * blocks_per_multiprocessor;
  return narrow_int(std::clamp<int64_t>(work_items, 1, resident));
}

/// Sums over the first dimension. ATen's sum takes several times as long at these sizes.
inline Tensor sum_parts(const Tensor& parts) {
  Tensor sums = empty(parts, parts.sizes().slice(1));
  kernels::sum_parts(pointer(parts), narrow_int(parts.size(0)), narrow_int(sums.numel()),
                     pointer(sums), stream());
  return sums;
}

}  // namespace inphase::ops::cuda
