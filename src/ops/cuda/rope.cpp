#include "ops/rope.h"

#include "kernels/rotation.h"
#include "ops/cuda/views.h"

namespace inphase::ops {

Tensor RopeRotation::on_kernel(const Tensor& x, bool interleaved) const {
  Tensor heads = x.dim() == 3 ? x : x.unsqueeze(1);
  if (!cuda::has_aligned_rows(heads.select(1, 0)) || heads.stride(1) % 8 != 0) {
    heads = heads.clone(at::MemoryFormat::Contiguous);
  }
  const Tensor positions = positions_.to(at::kInt).contiguous();
  Tensor rotated = cuda::empty(x, x.sizes());
  kernels::rotate_heads({.x = cuda::input(heads.select(1, 0)),
                         .head_stride = heads.stride(1),
                         .rows = heads.size(0),
                         .heads = cuda::narrow_int(heads.size(1)),
                         .width = cuda::narrow_int(heads.size(2)),
                         .positions = cuda::pointer<int32_t>(positions),
                         .frequencies = cuda::pointer(frequencies_),
                         .pairs = cuda::narrow_int(frequencies_.size(0)),
                         .magnitude = magnitude_,
                         .direction = direction_,
                         .interleaved = interleaved},
                        cuda::output(rotated), cuda::stream());
  return rotated;
}

}  // namespace inphase::ops
