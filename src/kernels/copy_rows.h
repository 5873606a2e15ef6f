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

/// Copies row `sources[i]` of `table` to row i of `rows`. No later kernel starts before the earlier
/// ones have ended, so those of a decode step may read its inputs without waiting.
struct RowReads {
  Input table;
  Output rows;
  const int32_t* sources;
  int count;
  int width;  // a multiple of 8
};

void read_rows(const RowReads& op, cudaStream_t stream);

}  // namespace inphase::kernels
