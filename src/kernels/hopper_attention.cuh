#pragma once

#include "kernels/packed_attention.h"
#include "kernels/tile_copy.cuh"
#include "kernels/tile_mma.cuh"
#include "kernels/tma.cuh"

// Shared by Hopper's attention kernels. Each block has two consumer warpgroups that alternate on
// the tensor cores, and one producer thread that issues TMA loads. 64 rows of a head are N panels,
// or N tiles, side by side.
namespace inphase::kernels {

inline constexpr int kConsumers = 2;
inline constexpr int kConsumerThreads = kConsumers * kWarpgroup;
inline constexpr int kAttentionThreads = (kConsumers + 1) * kWarpgroup;

struct AttentionMaps {
  /// `d_output` is only for a backward pass.
  explicit AttentionMaps(const PackedAttention& op, Input d_output_rows = {})
      : q(make_panel_map(op.q, op.query_rows, int64_t{op.query_heads} * op.width)),
        k(make_panel_map(op.k, op.key_rows, int64_t{op.key_heads} * op.width)),
        v(make_panel_map(op.v, op.key_rows, int64_t{op.key_heads} * op.width)),
        d_output(d_output_rows.data == nullptr
                     ? CUtensorMap()
                     : make_panel_map(d_output_rows, op.query_rows,
                                      int64_t{op.query_heads} * op.width)) {}

  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  CUtensorMap d_output;
};

/// What a backward pass needs of one chunk of queries and one head, besides their rows.
struct alignas(16) QueryStats {
  float log_sum[kTile];  // in units of log2; infinite past the segment's end, which zeroes P
  float output_dot[kTile];
  int64_t first_pair;
};
static_assert(sizeof(QueryStats) == kQueryChunkBytes);

/// The index of a segment's query chunk and head, in scratch memory that covers all segments.
__device__ inline int64_t scratch_index(const PackedAttention& op, const AttentionChunk& segment,
                                        int query_chunk, int head) {
  return int64_t{segment.first_query_chunk + query_chunk} * op.query_heads + head;
}

void find_query_stats(const PackedAttention& op, Input d_output, QueryStats* stats,
                      cudaStream_t stream);

/// In the backward pass, a block's keys visit every query chunk that sees them, for each head of
/// their GQA group. All blocks start from the last chunk, so they read the same queries at about
/// the same time.
struct KeyBlock {
  __device__ KeyBlock(const PackedAttention& op, const AttentionChunk& keys, int head)
      : chunk(keys), key_head(head), group_size(op.query_heads / op.key_heads) {}

  /// Calls visit(item, query chunk, head).
  template <bool kCausal = true, typename Visit>
  __device__ void for_each_item(Visit visit) const {
    const int first = kCausal ? chunk.first_seeing_chunk() : 0;
    int item = 0;
#pragma unroll 1
    for (int index = chunk.query_chunks() - 1; index >= first; --index) {
#pragma unroll 1
      for (int member = 0; member < group_size; ++member) {
        visit(item++, index, key_head * group_size + member);
      }
    }
  }

  __device__ int first_row() const {
    return chunk.key_begin + chunk.index * kTile;
  }
  __device__ int rows() const {
    return chunk.key_count - chunk.index * kTile;
  }

  AttentionChunk chunk;
  int key_head;
  int group_size;
};

#ifdef INPHASE_HOPPER_CODE

/// Starts sums += weights * panels.
template <int N>
__device__ void start_adding(Tile (&sums)[N], const Operand& weights, const Panel (&panels)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    HopperMma::add(sums[i], weights, panels[i]);
  }
}

template <int N>
__device__ void finish_adding(Tile (&sums)[N]) {
#pragma unroll
  for (Tile& sum : sums) {
    HopperMma::wait(sum);
  }
}

/// Stores a warpgroup's accumulators through `staging`, scaling a thread's two rows by `factors`.
template <int N>
__device__ void store_head(Bf16* first, int64_t stride, int rows, const Tile (&sums)[N],
                           Floats<2> factors, Panel (&staging)[N]) {
  named_barrier(1 + warpgroup_id(), kWarpgroup);
#pragma unroll
  for (int q = 0; q < N; ++q) {
    store_operand(staging[q],
                  make_operand([&](int i) { return sums[q][i] * factors[Tile::half(i)]; }));
  }
  named_barrier(1 + warpgroup_id(), kWarpgroup);
#pragma unroll
  for (int q = 0; q < N; ++q) {
    store_rows<kWarpgroup>(first + q * kTile, stride, rows, staging[q]);
  }
}

#endif

}  // namespace inphase::kernels
