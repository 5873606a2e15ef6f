#pragma once

#include "kernels/chunk.h"
#include "kernels/types.h"

// Causal attention over packed segments on Hopper, for heads of width 256 and an even number of
// query heads to each key head. A segment's queries are the last of its keys' tokens.
namespace inphase::kernels {

inline constexpr int kWideHead = 256;

/// A chunk of one segment's queries or keys. Blocks start in the order of their list, so the ones
/// with the most work should come first.
struct alignas(16) AttentionChunk {
  int32_t query_begin;  // the segment's rows
  int32_t query_count;
  int32_t key_begin;
  int32_t key_count;
  int32_t index;              // of the chunk within the segment
  int32_t first_query_chunk;  // of the segment, counting the query chunks of all segments
  int64_t first_pair;         // for queries: how many pairs the earlier query chunks have

  __host__ __device__ int past() const { return key_count - query_count; }
  __host__ __device__ int query_chunks() const {
    return (query_count + kChunkRows - 1) / kChunkRows;
  }

  /// As a chunk of queries: how many chunks of keys it sees. Each makes a pair with it.
  __host__ __device__ int visible_key_chunks() const {
    const int end = past() + (index + 1) * kChunkRows;
    return ((end < key_count ? end : key_count) + kChunkRows - 1) / kChunkRows;
  }

  /// As a chunk of keys: the first chunk of queries that sees it.
  __host__ __device__ int first_seeing_chunk() const {
    const int query = index * kChunkRows - past();
    return query > 0 ? query / kChunkRows : 0;
  }
};

struct WideAttention {
  Input q;  // [query rows, query heads * 256]
  Input k;  // [key rows, key heads * 256]
  Input v;
  Output output;
  float* log_sums;  // [query heads, query rows]
  int query_rows;
  int key_rows;
  int query_heads;
  int key_heads;
  const AttentionChunk* query_chunks;
  int query_chunk_count;
};

void wide_attention_forward(const WideAttention& op, cudaStream_t stream);

// Bytes of scratch memory for each query head.
inline constexpr int64_t kQueryChunkBytes = 2 * 256 + 16;
inline constexpr int64_t kPairBytes = 8192;

struct WideAttentionBackward {
  Input d_output;
  const AttentionChunk* key_chunks;
  int key_chunk_count;
  void* query_scratch;  // for each chunk of queries
  void* pair_scratch;   // for each pair
  Output d_q;
  Output d_k;
  Output d_v;
};

void wide_attention_backward(const WideAttention& op, const WideAttentionBackward& pass,
                             cudaStream_t stream);

}  // namespace inphase::kernels
