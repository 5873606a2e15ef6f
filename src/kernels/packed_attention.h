#pragma once

#include "kernels/chunk.h"
#include "kernels/types.h"

// Attention over packed segments. Queries align with the end of their segment's keys.
namespace inphase::kernels {

/// Without a mask, a query sees all keys of its segment. Only the narrow kernels offer that.
enum class AttentionMask { kCausal, kNone };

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

/// The backward pass's scratch bytes for each query chunk and head.
inline constexpr int64_t kQueryChunkBytes = 2 * 256 + 16;

struct PackedAttention {
  Input q;  // [query rows, query heads * width]
  Input k;  // [key rows, key heads * width]
  Input v;
  Output output;
  float* log_sums;  // [query heads, query rows]
  int query_rows;
  int key_rows;
  int query_heads;
  int key_heads;
  int width;
  const AttentionChunk* query_chunks;
  int query_chunk_count;
  AttentionMask mask;
};

}  // namespace inphase::kernels
