#pragma once

#include "kernels/types.h"

namespace inphase::kernels {

/// Copies block `from[i]` to block `to[i]`, within each of several arrays of blocks. No block that
/// is written may also be read.
struct BlockCopies {
  static constexpr int kMostArrays = 128;

  struct Array {
    void* data;
    int64_t block_bytes;  // a multiple of 16
  };

  Array arrays[kMostArrays];
  int array_count;
  const int64_t* from;
  const int64_t* to;
  int count;
};

void copy_blocks(const BlockCopies& op, cudaStream_t stream);

}  // namespace inphase::kernels
