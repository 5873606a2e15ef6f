#pragma once

#include "core/types.h"
#include "ops/cpu/launch.h"

// From tensors to what the kernels take.
namespace inphase::ops::cpu {

/// The tensor with unit stride along its last dimension. An undefined one stays so.
inline Tensor with_dense_rows(const Tensor& x) {
  return !x.defined() || x.stride(-1) == 1 ? x : x.contiguous();
}

/// `with_dense_rows` in float32, which `view` needs.
inline Tensor as_floats(const Tensor& x) {
  return x.defined() ? with_dense_rows(x.to(at::kFloat)) : x;
}

inline Tensor empty_floats(at::IntArrayRef shape) {
  return at::empty(shape, at::kFloat);
}

inline Tensor zero_floats(at::IntArrayRef shape) {
  return at::zeros(shape, at::kFloat);
}

/// Null for an undefined tensor.
template <typename T = float>
T* pointer(const Tensor& x) {
  return x.defined() ? x.data_ptr<T>() : nullptr;
}

inline View view(const Tensor& x) {
  return x.defined() ? View{pointer(x), x.stride(0), x.dim() > 2 ? x.stride(1) : 0} : View();
}

/// A float32 or bfloat16 matrix with unit stride along either dimension.
inline Matrix matrix(const Tensor& x) {
  const bool transposed = x.stride(1) != 1;
  return {x.const_data_ptr(), x.stride(transposed ? 1 : 0), x.scalar_type() == at::kBFloat16,
          transposed};
}

inline RowShape row_shape(const Tensor& x) {
  return {x.size(0), x.dim() > 2 ? x.size(1) : 1, x.size(-1)};
}

inline int64_t task_count(RowShape shape) {
  return ceil_div(shape.rows, RowShape::kTaskRows);
}

template <typename Job>
void launch_rows(const Job& job, RowShape shape) {
  launch(job, task_count(shape), shape.rows * shape.heads * shape.width);
}

}  // namespace inphase::ops::cpu
