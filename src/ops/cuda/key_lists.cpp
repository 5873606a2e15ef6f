#include "kernels/key_lists.h"

#include "ops/batch.h"
#include "ops/cuda/views.h"
#include "ops/top_k_keys.h"

namespace inphase::ops::cuda {

Tensor find_cache_rows(const Batch& batch, int64_t block_length, int64_t count) {
  const Tensor& table = batch.page_table;
  Tensor rows = empty(table, {table.size(0), count}, at::kLong);
  kernels::find_cache_rows({.page_table = {pointer<int32_t>(table), table.size(1)},
                            .positions = pointer<int32_t>(batch.positions),
                            .rows = narrow_int(table.size(0)),
                            .block_length = narrow_int(block_length),
                            .count = narrow_int(count)},
                           pointer<int64_t>(rows), stream());
  return rows;
}

void pad_picks(TopKKeys& keys, const Tensor& picks, int64_t count) {
  const Tensor dense = picks.to(at::kInt).contiguous();
  keys.picks = empty(dense, {dense.size(0), count});
  keys.used = empty(dense, {dense.size(0)});
  kernels::pad_picks({.picks = {pointer<int32_t>(dense), dense.size(1)},
                      .queries = narrow_int(dense.size(0)),
                      .count = narrow_int(dense.size(1)),
                      .padded_count = narrow_int(count),
                      .padded = pointer<int32_t>(keys.picks),
                      .used = pointer<int32_t>(keys.used)},
                     stream());
}

}  // namespace inphase::ops::cuda
