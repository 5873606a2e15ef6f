#pragma once

#include "kernels/types.h"

namespace inphase::kernels {

/// RoPE alone, for the layers whose attention kernels do not apply it.
struct Rotation {
  Input x;  // [rows, heads, width], with a width that is a multiple of 8
  int64_t head_stride;
  int64_t rows;
  int heads;
  int width;
  const int32_t* positions;
  const float* frequencies;
  int pairs;  // a multiple of 8
  float magnitude;
  float direction;  // -1 turns back

  /// Adjacent columns at a head's end form the pairs. Otherwise it is rotate-half, at its start.
  bool interleaved;
};

/// `y` is dense.
void rotate_heads(const Rotation& op, Output y, cudaStream_t stream);

}  // namespace inphase::kernels
