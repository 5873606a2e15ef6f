#include "ops/rows.h"

#include "core/autograd.h"

namespace inphase::ops {

void add_rows(const Tensor& sums, const Tensor& indices, const Tensor& rows) {
  if constexpr (kCudaBuilt) {
    if (sums.is_cuda()) {
      cuda::add_rows(sums.flatten(1), indices, rows.flatten(1));
      return;
    }
  }
  sums.copy_(widen(sums).index_add_(0, indices, widen(rows)));
}

Tensor sum_rows(const Tensor& rows, const Tensor& indices, int64_t count) {
  std::vector<int64_t> shape = rows.sizes().vec();
  shape.front() = count;
  Tensor sums = at::zeros(shape, rows.options());
  add_rows(sums, indices, rows);
  return sums;
}

Tensor take_rows(const Tensor& x, const Tensor& indices) {
  Tensor rows = x.detach().index_select(0, indices);
  if (needs_backward({x})) {
    record_backward("TakeRows", {x}, {rows}, [indices, count = x.size(0)](const Tensors& grads) {
      return Tensors{sum_rows(grads[0], indices, count)};
    });
  }
  return rows;
}

}  // namespace inphase::ops
