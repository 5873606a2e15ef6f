#pragma once

#include "kernels/delta_rule.h"
#include "kernels/tile_copy.cuh"
#include "kernels/tile_mma.cuh"
#include "kernels/tma.cuh"

// The scratch data that the delta rule's kernels exchange, for one chunk of one value head.
//
// q and k enter the tensor cores unnormalised. Their per-row norms are folded into the float32
// decay vectors, which saves both a pass and a rounding.
namespace inphase::kernels {

static_assert(kChunkRows == kTile);

/// A row of a head spans two panels.
inline constexpr int kHalves = kDeltaWidth / kTile;

/// One value for each row. Past the segment's end, g, beta and the scales are 0, so those rows of
/// the inputs may hold any finite values.
struct alignas(16) ChunkGates {
  float log_decay[kTile];  // G, the running sum of g
  float beta[kTile];
  float query_scale[kTile];  // the op's scale over the norm of q
  float key_scale[kTile];    // one over the norm of k
  float query_reads[kTile];  // query_scale * exp(G): how a query sees the chunk's entry state
  float key_reads[kTile];    // key_scale * exp(G)
  float key_writes[kTile];   // key_scale * exp(G_last - G): how a key reaches the exit state

  __device__ float chunk_decay() const { return exp_fast(log_decay[kTile - 1]); }

  /// exp(G_row - G_column) for value i of a Tile, or 0 where the column is later than
  /// `row - kLag`. It is masked before the exponential, which would overflow there.
  template <int kLag>
  __device__ float pair_decay(int i) const {
    const float exponent = log_decay[Tile::row(i)] - at_column(log_decay, i);
    return exp_fast(Tile::column(i) + kLag <= Tile::row(i) ? exponent : -INFINITY);
  }
};

/// The part of a chunk's work that does not depend on the state.
struct ChunkPlan {
  /// The transpose of T, which maps the chunk's residuals to its state updates:
  /// T = inverse(I + strictly_lower(beta K K' * D)) diag(beta), with D the decay between rows.
  /// It is split into high and low bfloat16 parts, because rounding T is the largest error when
  /// keys are similar.
  StoredPanel solve[2];
  StoredPanel scores;  // P = Q K' * D
  ChunkGates gates;
};

/// A state, or its gradient, at a chunk's edge: [value half][key half].
struct ChunkState {
  StoredPanel quarters[kHalves][kHalves];
};

/// N, what the chunk's tokens write, with a column for each token: [value half].
struct ChunkWritten {
  StoredPanel halves[kHalves];
};

static_assert(sizeof(ChunkPlan) == kDeltaPlanBytes && sizeof(ChunkState) == kDeltaStateBytes &&
              sizeof(ChunkWritten) == kDeltaWrittenBytes);

template <typename T>
__device__ T& of_chunk(void* scratch, const DeltaRule& op, int chunk, int head) {
  return static_cast<T*>(scratch)[int64_t{chunk} * op.value_heads + head];
}

/// TMA tensor maps for q and k.
struct KeyMaps {
  explicit KeyMaps(const DeltaRule& op)
      : q(make_panel_map(op.q, op.rows, int64_t{op.key_heads} * kDeltaWidth)),
        k(make_panel_map(op.k, op.rows, int64_t{op.key_heads} * kDeltaWidth)) {}

  CUtensorMap q;
  CUtensorMap k;
};

inline CUtensorMap make_value_map(const DeltaRule& op, Input values) {
  return make_panel_map(values, op.rows, int64_t{op.value_heads} * kDeltaWidth);
}

struct QueriesAndKeys {
  Panel q[kHalves];
  Panel k[kHalves];

  template <int kThreads>
  __device__ void fetch(const DeltaRule& op, int key_head, int first_row, int rows) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int column = key_head * kDeltaWidth + half * kTile;
      fetch_rows<kThreads>(q[half], op.q.row(first_row) + column, op.q.stride, rows);
      fetch_rows<kThreads>(k[half], op.k.row(first_row) + column, op.k.stride, rows);
    }
  }

#ifdef INPHASE_HOPPER_CODE
  __device__ void fetch(const KeyMaps& maps, int key_head, int first_row, const Barrier& barrier) {
    bulk_fetch(q, maps.q, first_row, key_head * kDeltaWidth, barrier);
    bulk_fetch(k, maps.k, first_row, key_head * kDeltaWidth, barrier);
  }
#endif
};

// Two steps of the forward pass, on tiles with a row for each value column.

/// Starts N = T (V - key_reads K S), from `recalled`, which is K S.
template <typename Mma, typename P>
__device__ void start_written(Tile& written, const Operand& values, const Tile& recalled,
                              const ChunkGates& gates, const P (&solve)[2]) {
  const Operand residual = make_operand(
      [&](int i) { return fmaf(-recalled[i], at_column(gates.key_reads, i), values[i]); });
  Mma::set(written, residual, solve[0]);
  Mma::add(written, residual, solve[1]);
}

/// key_writes N: the updates, decayed to the end of the chunk.
__device__ inline Operand lasting_writes(const Tile& written, const ChunkGates& gates) {
  return make_operand([&](int i) { return written[i] * at_column(gates.key_writes, i); });
}

__device__ inline int key_head_of(const DeltaRule& op, int value_head) {
  return value_head / (op.value_heads / op.key_heads);
}

void plan_chunks(const DeltaRule& op, const DeltaRuleForward& pass, cudaStream_t stream);
void chunk_gradients(const DeltaRule& op, const DeltaRuleBackward& pass, cudaStream_t stream);

}  // namespace inphase::kernels
