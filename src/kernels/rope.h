#pragma once

#include "kernels/chunk.h"
#include "kernels/types.h"

// The element-wise work on either side of softmax attention.
namespace inphase::kernels {

/// An attention layer's projection: query heads, each followed by its gate if there are any, then
/// key heads, then value heads.
struct AttentionHeads {
  Input projected;
  int64_t rows;
  int query_heads;
  int key_heads;
  int width;  // 64, 128 or 256
  bool gated;

  /// Heads are numbered through queries, keys and values.
  __host__ __device__ int first_column(int head) const {
    const int gates_before = head < query_heads ? head : query_heads;
    return (head + (gated ? gates_before : 0)) * width;
  }
};

/// RMSNorm of each query and key head, then RoPE.
struct Rope {
  AttentionHeads heads;
  const float* query_norm;  // both are null for no norm
  const float* key_norm;
  float eps;
  float weight_offset;
  const int32_t* positions;
  const float* frequencies;
  int pairs;  // a power of two, at least 8
  float magnitude;

  // For sequences with images. Either may be null.
  const int32_t* axes;    // [rows, 3]: pair k turns by entry k mod 3, in place of the position
  const int32_t* shifts;  // [rows]: in a decode step, a row turns by its position plus this
};

void rope_forward(const Rope& op, Output q, Output k, cudaStream_t stream);

struct PagedCache {
  Output keys;  // [pages * kPageTokens, key heads * width]
  Output values;
  Rows<const int32_t> page_table;
};

/// For a decode step in exact mode: keys and values go to the cache, unless the row's position is
/// negative.
void rope_into_cache(const Rope& op, Output q, const PagedCache& cache, cudaStream_t stream);

/// Fills the q, k and v columns of d_projected. `d_norms` is [parts, 2, width], partial sums for
/// the two norms' weights.
void rope_backward(const Rope& op, Input d_q, Input d_k, Input d_v, Output d_projected,
                   float* d_norms, int parts, cudaStream_t stream);

/// y = x * sigmoid(gate), for [rows, query heads * width].
void output_gate_forward(const AttentionHeads& heads, Input x, Output y, cudaStream_t stream);

/// Fills d_x and the gates' columns of d_projected.
void output_gate_backward(const AttentionHeads& heads, Input x, Input d_y, Output d_x,
                          Output d_projected, cudaStream_t stream);

}  // namespace inphase::kernels
