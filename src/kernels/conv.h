#pragma once

#include "kernels/chunk.h"
#include "kernels/types.h"

namespace inphase::kernels {

inline constexpr int kConvWidth = 4;

/// SiLU of a causal depthwise conv over packed segments.
struct CausalConv {
  Input x;
  const float* weight;  // [columns, kConvWidth]
  int columns;          // a multiple of 8
  const Chunk* chunks;
  int chunk_count;

  /// [segments, kConvWidth - 1]: the rows of `history` before each segment, or -1 for zeros.
  /// Null if every segment starts a sequence.
  const int64_t* history_rows;
  Input history;
};

void causal_conv_forward(const CausalConv& op, Output y, cudaStream_t stream);

struct CausalConvGrads {
  Output x;
  Output history;  // one row for each of `history_rows`
  float* weight;   // [chunks, columns, kConvWidth]: partial sums
};

void causal_conv_backward(const CausalConv& op, Input d_y, const CausalConvGrads& grads,
                          cudaStream_t stream);

}  // namespace inphase::kernels
