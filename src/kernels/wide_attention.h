#pragma once

#include "kernels/packed_attention.h"

// Packed attention on Hopper, for heads of width 256.
namespace inphase::kernels {

inline constexpr int kWideHead = 256;

/// Then a block takes two adjacent chunks of queries, and `op.query_chunks` lists only the even
/// ones.
inline bool has_odd_groups(const PackedAttention& op) {
  return op.query_heads / op.key_heads % 2 != 0;
}

void wide_attention_forward(const PackedAttention& op, cudaStream_t stream);

/// Scratch bytes of dS for each pair of query and key chunks, and each query head.
inline constexpr int64_t kPairBytes = 8192;

struct WideAttentionBackward {
  Input d_output;
  const AttentionChunk* key_chunks;
  int key_chunk_count;
  const AttentionChunk* all_query_chunks;
  int all_query_chunk_count;
  void* query_scratch;  // for each chunk of queries
  void* pair_scratch;   // for each pair
  Output d_q;
  Output d_k;
  Output d_v;
};

void wide_attention_backward(const PackedAttention& op, const WideAttentionBackward& pass,
                             cudaStream_t stream);

}  // namespace inphase::kernels
