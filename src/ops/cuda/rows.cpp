#include "ops/rows.h"

#include "kernels/add_rows.h"
#include "kernels/copy_rows.h"
#include "ops/cuda/views.h"

namespace inphase::ops::cuda {

void add_rows(const Tensor& sums, const RowMap& map, const Tensor& rows) {
  TORCH_CHECK(sums.stride(1) == 1, "sums need dense rows");
  const auto& [targets, sources] = map.sorted();
  const Tensor dense = rows.contiguous();
  const kernels::RowSums op = {
      .sums = sums.data_ptr(),
      .sums_stride = sums.stride(0),
      .float_sums = sums.scalar_type() == at::kFloat,
      .rows = dense.const_data_ptr(),
      .float_rows = dense.scalar_type() == at::kFloat,
      .targets = pointer<int32_t>(targets),
      .sources = pointer<int64_t>(sources),
      .count = narrow_int(dense.size(0)),
      .width = narrow_int(dense.size(1)),
  };
  kernels::add_rows(op, stream());
}

void write_rows(const Tensor& table, const Tensor& targets, const Tensor& rows) {
  const Tensor aligned = with_aligned_rows(rows);
  kernels::write_rows({output(table), input(aligned), pointer<int64_t>(targets),
                       narrow_int(rows.size(0)), narrow_int(rows.size(1))},
                      stream());
}

Tensor read_rows(const Tensor& table, const Tensor& sources) {
  const Tensor dense = sources.contiguous();
  Tensor rows = empty(table, {sources.size(0), table.size(1)});
  kernels::read_rows({input(table), output(rows), pointer<int32_t>(dense), narrow_int(rows.size(0)),
                      narrow_int(rows.size(1))},
                     stream());
  return rows;
}

}  // namespace inphase::ops::cuda
