#pragma once

#include "kernels/delta_pending.h"
#include "kernels/types.h"

namespace inphase::kernels {

/// One token of each sequence through all of Gated DeltaNet between its projections, for heads of
/// width 128 and a conv of width 4.
struct DeltaStep {
  Input projected;  // q, k, v, z, b, a
  const float* conv;
  const float* a_log;
  const float* dt_bias;
  const float* norm;
  float eps;
  int rows;
  int key_heads;
  int value_heads;

  const int32_t* slots;      // [rows]
  const int32_t* positions;  // [rows]; -1 marks a padding row, whose output is zero
  Bf16* windows;             // [slots, 4, conv columns], indexed by position % 4
  float* states;             // [slots, value heads, value width, key width]
  PendingWrites* pending;    // [slots, value heads]
};

void delta_step(const DeltaStep& op, Output output, cudaStream_t stream);

}  // namespace inphase::kernels
