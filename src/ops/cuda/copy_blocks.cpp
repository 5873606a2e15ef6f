#include "ops/copy_blocks.h"

#include "kernels/copy_blocks.h"
#include "ops/cuda/views.h"

namespace inphase::ops::cuda {

void copy_blocks(const Tensors& tensors, int64_t count, const Tensor& from, const Tensor& to) {
  kernels::BlockCopies op = {.from = pointer<int64_t>(from),
                             .to = pointer<int64_t>(to),
                             .count = narrow_int(from.size(0))};
  for (const Tensor& tensor : tensors) {
    op.arrays[op.array_count++] = {tensor.data_ptr(),
                                   static_cast<int64_t>(tensor.nbytes()) / count};
    if (op.array_count == kernels::BlockCopies::kMostArrays || &tensor == &tensors.back()) {
      kernels::copy_blocks(op, stream());
      op.array_count = 0;
    }
  }
}

}  // namespace inphase::ops::cuda
