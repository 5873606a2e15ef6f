#pragma once

#include "kernels/types.h"

namespace inphase::kernels {

/// Adds row `sources[i]` of `rows` to row `targets[i]` of `sums`, in the order of i. Both matrices
/// are float32 or bfloat16, and the sums are no narrower than the rows.
struct RowSums {
  void* sums;
  int64_t sums_stride;
  bool float_sums;
  const void* rows;  // dense
  bool float_rows;
  const int32_t* targets;  // sorted; negative ones are skipped
  const int64_t* sources;
  int count;
  int width;
};

void add_rows(const RowSums& op, cudaStream_t stream);

}  // namespace inphase::kernels
