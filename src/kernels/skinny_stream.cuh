#pragma once

#include "kernels/byte_map.cuh"
#include "kernels/code_panel.cuh"
#include "kernels/skinny_gemm.h"

// How the skinny GEMM's work is divided, and how its factors reach shared memory.
//
// A tile is up to 64 rows of the weight. A stage is two panels of a tile, or one if it is packed,
// with the same columns of x. A block takes some tiles, and for each of them a run of stages: all,
// or if the blocks of a cluster split the inner dimension, its share. An adapter's stages follow
// the main ones.
namespace inphase::kernels {

inline constexpr int kStagePanels = 2;
template <typename Codec>
inline constexpr int kWeightPanels = kIsPacked<Codec> ? 1 : kStagePanels;
template <typename Codec>
inline constexpr int kXPanels = kWeightPanels<Codec>* kCoveredPanels<Codec>;
inline constexpr int kMaxSlots = 16;
inline constexpr int kPrefetchedStages = 2;  // into the L2 cache, once the ring is first full

struct SkinnyPlan {
  int tile_rows;
  int tiles;
  int block_tiles;  // the last block may have fewer
  int split_bits;   // the logarithm of a cluster's size
  int main_stages;
  int stages;
  int slots;           // of the ring in shared memory
  int slot_bytes;      // the weight's panels, then x's, then x's scales or a packed weight's
  int early_window;    // stages of the weight that may be on their way while x is not there yet
  int scale_bits;      // the logarithm of the runs of 32 columns that share a packed weight's scale
  int scale_row_bits;  // and of the rows that do
};

/// For the main factors, then the adapter's. The weight's rows are [group, half, 8 rows], so that
/// for a SwiGLU, 8 rows of the gate and the same of `up` can take turns. Each pair then meets in a
/// thread.
struct SkinnyMaps {
  CUtensorMap weight[2];
  CUtensorMap x[2];
};

/// Like `Ring`, with a number of slots that is chosen at run time, and two producers.
struct SlotBarriers {
  Barrier has_weight[kMaxSlots];
  Barrier has_x[kMaxSlots];
  Barrier is_free[kMaxSlots];
};

struct Cursor {
  int slot = 0;
  int lap = 0;

  __device__ void advance(int slots) {
    if (++slot == slots) {
      slot = 0;
      ++lap;
    }
  }
};

#ifdef INPHASE_HOPPER_CODE

/// One block's share of the work, and its ring. All lanes of a warp construct it together.
struct SkinnyShare {
  __device__ SkinnyShare(const SkinnyPlan& plan, uint32_t ring_address, SlotBarriers& ring_barriers)
      : rank(blockIdx.x & ((1 << plan.split_bits) - 1)),
        first_tile((blockIdx.x >> plan.split_bits) * plan.block_tiles),
        end_tile(min(first_tile + plan.block_tiles, plan.tiles)),
        first_stage(rank * plan.stages >> plan.split_bits),
        end_stage((rank + 1) * plan.stages >> plan.split_bits),
        ring(warp_uniform(ring_address)),
        barriers(*static_cast<SlotBarriers*>(
            __cvta_shared_to_generic(warp_uniform(shared_address(&ring_barriers))))) {}

  /// Calls visit(cursor, tile, stage) for each stage in turn, once its slot is free.
  template <typename Visit>
  __device__ void produce(const SkinnyPlan& plan, Visit visit) const {
    Cursor cursor;
#pragma unroll 1
    for (int tile = first_tile; tile < end_tile; ++tile) {
#pragma unroll 1
      for (int stage = first_stage; stage < end_stage; ++stage) {
        if (cursor.lap > 0) {
          barriers.is_free[cursor.slot].wait(cursor.lap - 1);
        }
        visit(cursor, tile, stage);
        cursor.advance(plan.slots);
      }
    }
  }

  int rank;  // in the cluster
  int first_tile;
  int end_tile;
  int first_stage;
  int end_stage;
  uint32_t ring;
  SlotBarriers& barriers;
};

/// By one thread, which does not wait for earlier kernels.
template <typename Codec>
__device__ void fetch_weights(const SkinnyGemm& op, const SkinnyPlan& plan, const SkinnyMaps& maps,
                              const SkinnyShare& share, int expert) {
  constexpr int kPanels = kWeightPanels<Codec>;
  // A weight is read once a step, so it should not push activations and state out of the L2 cache.
  const uint64_t policy = evict_first();
  const int panel_bytes = plan.tile_rows * kPanelBytes;
  const int tile_groups = plan.tile_rows / (op.swiglu ? 16 : 8);
  const int first_group = expert * (op.weight_rows / 8);
  share.produce(plan, [&](Cursor cursor, int tile, int stage) {
    // More requests than keep memory busy only queue up, ahead of the small reads of earlier
    // kernels.
    if (cursor.lap == 0 && cursor.slot >= plan.early_window) {
      share.barriers.has_weight[cursor.slot - plan.early_window].wait(0);
    }
    const bool is_main = stage < plan.main_stages;
    const int byte = (is_main ? stage : stage - plan.main_stages) * kPanels * kPanelBytes;
    Barrier& barrier = share.barriers.has_weight[cursor.slot];
    barrier.arrive_expecting(kPanels * panel_bytes);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".L2::cache_hint [%0], [%1, {%2, 0, 0, %3}], [%4], %5;" ::"r"(
              share.ring + cursor.slot * plan.slot_bytes + panel * panel_bytes),
          "l"(&maps.weight[is_main ? 0 : 1]), "r"(byte + panel * kPanelBytes),
          "r"(first_group + tile * tile_groups), "r"(barrier.address()), "l"(policy)
          : "memory");
    }
    if (cursor.lap == 0 && cursor.slot == plan.slots - 1) {
      share.barriers.has_weight[max(cursor.slot - 1, 0)].wait(0);
      for (int count = 0; count < kPrefetchedStages; ++count) {
        if (++stage == share.end_stage) {
          stage = share.first_stage;
          ++tile;
        }
        if (tile == share.end_tile || stage >= plan.main_stages) {
          break;
        }
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, 0, 0, %2}];" ::"l"(
                           &maps.weight[0]),
                       "r"((stage * kPanels + panel) * kPanelBytes),
                       "r"(first_group + tile * tile_groups));
        }
      }
    }
  });
}

/// By one thread.
template <int N, bool kFp8, typename Codec>
__device__ void fetch_x(const SkinnyGemm& op, const SkinnyPlan& plan, const SkinnyMaps& maps,
                        const SkinnyShare& share, int first_row) {
  const uint32_t first_x = share.ring + kWeightPanels<Codec> * plan.tile_rows * kPanelBytes;
  prefetch_map(maps.x[0]);
  wait_without_starting_next();
  share.produce(plan, [&](Cursor cursor, int /*tile*/, int stage) {
    const bool is_main = stage < plan.main_stages;
    const int panels = is_main ? kXPanels<Codec> : kWeightPanels<Codec>;
    const int bytes = panels * N * kPanelBytes;
    const int byte = (is_main ? stage : stage - plan.main_stages) * panels * kPanelBytes;
    const int scaled_panels = min((op.main.row_bytes - byte) / kPanelBytes, panels);
    const int scale_bytes = kFp8 ? scaled_panels * static_cast<int>(op.scales.x.stride) * 4 : 0;
    const uint32_t place = first_x + cursor.slot * plan.slot_bytes;
    Barrier& barrier = share.barriers.has_x[cursor.slot];
    barrier.arrive_expecting(bytes + scale_bytes);
#pragma unroll
    for (int panel = 0; panel < kXPanels<Codec> && panel < panels; ++panel) {
      asm volatile(
          "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
          "[%0], [%1, {%2, %3}], [%4];" ::"r"(place + panel * N * kPanelBytes),
          "l"(&maps.x[is_main ? 0 : 1]), "r"(byte + panel * kPanelBytes), "r"(first_row),
          "r"(barrier.address())
          : "memory");
    }
    if constexpr (kFp8) {
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
          "[%3];" ::"r"(place + bytes),
          "l"(op.scales.x.row(stage * kStagePanels)), "r"(scale_bytes), "r"(barrier.address())
          : "memory");
    }
  });
}

#endif

}  // namespace inphase::kernels
