#pragma once

#include "kernels/types.h"

namespace inphase::kernels {

/// Copies row i of `rows` to row `targets[i]` of `table`, and skips negative targets.
struct RowWrites {
  Output table;
  Input rows;
  const int64_t* targets;
  int count;
  int width;  // a multiple of 8
};

void write_rows(const RowWrites& op, cudaStream_t stream);

}  // namespace inphase::kernels
