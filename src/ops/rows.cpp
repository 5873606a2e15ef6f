#include "ops/rows.h"

#include "core/autograd.h"

namespace inphase::ops {
namespace {

[[maybe_unused]] bool has_row_kernels(const Tensor& table) {
  return table.is_cuda() && table.scalar_type() == at::kBFloat16 && table.size(1) % 8 == 0;
}

}  // namespace

const RowMap::Sorted& RowMap::sorted() const {
  if (!sorted_->indices.defined()) {
    std::tie(sorted_->indices, sorted_->places) =
        indices_.flatten().to(at::kInt).sort(/*stable=*/true, 0, /*descending=*/false);
  }
  return *sorted_;
}

void add_rows(const Tensor& sums, const RowMap& map, const Tensor& rows) {
  if constexpr (kCudaBuilt) {
    if (sums.is_cuda()) {
      cuda::add_rows(sums.flatten(1), map, rows.flatten(1));
      return;
    }
  }
  const Tensor indices = map.indices().flatten();
  const Tensor real = (indices >= 0).nonzero().squeeze(1);
  sums.copy_(
      widen(sums).index_add_(0, indices.index_select(0, real), widen(rows.index_select(0, real))));
}

Tensor sum_rows(const Tensor& rows, const RowMap& map, int64_t count) {
  std::vector<int64_t> shape = rows.sizes().vec();
  shape.front() = count;
  Tensor sums = at::zeros(shape, rows.options());
  add_rows(sums, map, rows);
  return sums;
}

void write_rows(const Tensor& table, const Tensor& targets, const Tensor& rows) {
  if constexpr (kCudaBuilt) {
    if (table.is_cuda() && table.size(1) * table.element_size() % 16 == 0) {
      cuda::write_rows(table.view(at::kBFloat16), targets, rows.view(at::kBFloat16));
      return;
    }
  }
  const Tensor real = (targets >= 0).nonzero().squeeze(1);
  table.index_copy_(0, targets.index_select(0, real), rows.index_select(0, real));
}

Tensor read_rows(const Tensor& table, const Tensor& sources) {
  if constexpr (kCudaBuilt) {
    if (has_row_kernels(table)) {
      return cuda::read_rows(table, sources);
    }
  }
  return table.index_select(0, sources);
}

Tensor take_rows(const Tensor& x, const Tensor& indices) {
  Tensor rows = x.detach().index_select(0, indices);
  if (needs_backward({x})) {
    record_backward("TakeRows", {x}, {rows}, [indices, count = x.size(0)](const Tensors& grads) {
      return Tensors{sum_rows(grads[0], RowMap(indices), count)};
    });
  }
  return rows;
}

}  // namespace inphase::ops
