#pragma once

#include "kernels/packed_attention.h"

// Packed attention on Hopper, for heads of width 64 or 128. A block takes two adjacent chunks, so
// the lists of work here hold only chunks of even index.
namespace inphase::kernels {

/// `op.query_chunks` must list only the even chunks.
void narrow_attention_forward(const PackedAttention& op, cudaStream_t stream);

/// A block's work in the backward pass.
struct KeyWork {
  int32_t chunk;  // among `key_chunks`
  int32_t key_head;
};

struct NarrowAttentionBackward {
  Input d_output;
  const AttentionChunk* key_chunks;
  const KeyWork* work;
  int work_count;
  void* query_scratch;  // [query chunks, query heads, kQueryChunkBytes]
  float* d_q_sums;      // scratch [query chunks, query heads, kChunkRows * width]
  Output d_q;
  Output d_k;
  Output d_v;
};

/// `op.query_chunks` lists every chunk. The queries' gradient is added up atomically, so its last
/// bits vary from run to run.
void narrow_attention_backward(const PackedAttention& op, const NarrowAttentionBackward& pass,
                               cudaStream_t stream);

}  // namespace inphase::kernels
