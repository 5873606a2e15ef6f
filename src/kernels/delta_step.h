#pragma once

#include "kernels/delta_recent.h"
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
  bool sigmoid_gate;
  int rows;
  int key_heads;
  int value_heads;

  const int32_t* slots;      // [rows]
  const int32_t* positions;  // [rows]; -1 marks a padding row, whose output is zero
  Bf16* windows;             // [slots, 4, conv columns], indexed by position % 4
  float* states;             // [slots, value heads, value width, key width]
};

// `pending` and `open` are [slots, value heads].
void delta_step(const DeltaStep& op, PendingWrites* pending, Output output, cudaStream_t stream);
void exact_delta_step(const DeltaStep& op, OpenChunk* open, Output output, cudaStream_t stream);

/// What a prefill computed, with segments that start at a chunk's edge.
struct PrefilledSegments {
  Input k;  // after the conv
  Input v;
  const float* g;
  const float* beta;
  const float* states;  // [segments, value heads, ...], after each segment's last whole chunk
  const int32_t* boundaries;
  const int32_t* slots;
  int count;
  int key_heads;
  int value_heads;
};

/// Saves each segment's partial last chunk, for `exact_delta_step` to continue.
void keep_open_chunks(const PrefilledSegments& op, OpenChunk* open, cudaStream_t stream);

}  // namespace inphase::kernels
