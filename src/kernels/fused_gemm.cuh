#pragma once

#include "kernels/fused_gemm.h"
#include "kernels/staging.cuh"
#include "kernels/strip.cuh"

// A persistent Hopper GEMM, x * weight', with a fused epilogue. Each block computes 128x256 output
// tiles ("patches") in turn. The two blocks of a cluster take vertically adjacent patches, and each
// multicasts half of the weight's rows to both.
//
// Rounded to bfloat16, a warpgroup's strip of a patch fits in registers beside the next one's
// accumulators. So its epilogue runs during the next patch's MMAs, in four parts that are spread
// evenly over them. The epilogue supplies:
//
//   kWeightMajor                     kOuter, or kInner to multiply by the weight untransposed
//   State                            what a thread carries from part to part of a strip
//   bool is_wanted()                 if not, the kernel ends at once
//   int weight_row(column, half)     the first of 128, for that half of the patches in a column
//   prepare(part, strip, state, staging)     starts the loads that the part will need
//   finish(part, strip, state, staging)      computes and stores it
namespace inphase::kernels {

/// A warpgroup's 64x256 share of the product.
struct RoundedStrip {
  Operand tiles[kStripTiles];
  int row;     // the first
  int column;  // in patches
};

namespace fused {

inline constexpr int kStrips = 2;
inline constexpr int kPair = 2;
inline constexpr int kPairRows = kPair * kStrips * kTile;
inline constexpr int kStages = 4;
inline constexpr int kConsumerWarps = kStrips * kWarpgroup / kWarp;
inline constexpr int kThreads = (kStrips + 1) * kWarpgroup;

struct Storage {
  Panel left[kStages][kStrips];
  Panel right[kStages][kStripTiles];
  Panel staged[kStrips][Staging::kBlocks];
  Barrier fetched[kConsumerWarps];
  Barrier filled[kStages];
  Barrier emptied[kStages];
};

/// The tile scheduler. Pairs of patches sweep down a band of x that fits in L2, then move right.
struct Work {
  CUtensorMap x;
  CUtensorMap weight;
  int pair_rows;
  int columns;
  int band;
  int steps;

  struct Patch {
    int row;
    int column;
  };

  __device__ static int first_own() { return static_cast<int>(blockIdx.x / kPair); }
  __device__ static int next_own(int index) { return index + static_cast<int>(gridDim.x / kPair); }
  __device__ bool has(int index) const { return index < pair_rows * columns; }

  /// This block's patch of the pair with that index.
  __device__ Patch patch(int index) const {
    const int top = index / (band * columns) * band;
    const int height = min(band, pair_rows - top);
    const int within = index - top * columns;
    const int row = (top + within % height) * kPairRows + blockIdx.x % kPair * kStrips * kTile;
    return {row, within / height};
  }
};

#ifdef INPHASE_HOPPER_CODE

__device__ inline void meet_other_block() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/// A TMA multicast: the panel and the barrier's bytes arrive at the same offset in both blocks.
__device__ inline void fetch_for_both(Panel& panel, const CUtensorMap& map, int row, int column,
                                      const Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(&panel)),
      "l"(&map), "r"(column), "r"(row), "r"(barrier.address()), "h"(uint16_t{0b11})
      : "memory");
}

/// Arrives once for this warp at the barrier in each block of the cluster.
__device__ inline void arrive_in_both(const Barrier& barrier) {
  if (lane_id() < kPair) {
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; "
        "mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(barrier.address()),
        "r"(lane_id())
        : "memory");
  }
}

template <typename Epilogue>
__device__ void produce(const Work& work, const Epilogue& epilogue, Storage& shared) {
  constexpr bool kTransposes = Epilogue::kWeightMajor == Major::kOuter;
  constexpr int kStageBytes = (kStrips + kStripTiles) * sizeof(Panel);
  const int half = blockIdx.x % kPair;
  unsigned item = 0;
#pragma unroll 1
  for (int index = Work::first_own(); work.has(index); index = Work::next_own(index)) {
    const auto [row, column] = work.patch(index);
    const int weight_row = epilogue.weight_row(column, half);
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step, ++item) {
      const unsigned stage = item % kStages;
      if (item >= kStages) {
        shared.emptied[stage].wait(static_cast<int>(item / kStages - 1));
      }
      Barrier& filled = shared.filled[stage];
      filled.arrive_expecting(kStageBytes);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int output = weight_row + i * kTile;
        fetch_for_both(shared.right[stage][2 * half + i], work.weight,
                       kTransposes ? output : step * kTile, kTransposes ? step * kTile : output,
                       filled);
        bulk_fetch(shared.left[stage][i], work.x, row + i * kTile, step * kTile, filled);
      }
    }
  }
}

/// The last round has no patch of its own, and only runs the epilogue of the one before.
template <typename Epilogue>
__device__ void consume(const Work& work, const Epilogue& epilogue, Storage& shared) {
  const int own = warp_uniform(warpgroup_id());
  Staging staging(shared.staged[own], shared.fetched[warp_uniform(warp_id())]);
  RoundedStrip before = {.row = -1};
  unsigned item = 0;
#pragma unroll 1
  for (int index = Work::first_own();; index = Work::next_own(index)) {
    const int steps = work.has(index) ? work.steps : 0;
    Strip sums = {};
    int step = 0;
    const auto multiply_until = [&](int end) {
#pragma unroll 1
      for (; step < end; ++step, ++item) {
        const unsigned stage = item % kStages;
        shared.filled[stage].wait(static_cast<int>(item / kStages));
        HopperStripMma::add<Major::kOuter, Epilogue::kWeightMajor>(sums, shared.left[stage][own],
                                                                   shared.right[stage]);
        HopperStripMma::wait<1>(sums);
        if (step > 0) {
          arrive_in_both(shared.emptied[(item - 1) % kStages]);
        }
      }
    };
    typename Epilogue::State state;
#pragma unroll
    for (int part = 0; part < kStripTiles; ++part) {
      // One step gives the last part's stores the time to leave the staging blocks.
      multiply_until(min(step + 1, steps));
      if (before.row >= 0) {
        epilogue.prepare(part, before, state, staging);
      }
      multiply_until((part + 1) * steps / kStripTiles);
      if (before.row >= 0) {
        epilogue.finish(part, before, state, staging);
      }
    }
    const auto [row, column] = work.patch(steps == 0 ? 0 : index);
    before.row = warp_uniform(row + own * kTile);
    before.column = warp_uniform(column);
    HopperStripMma::wait<0>(sums);
    if (steps == 0) {
      break;
    }
    arrive_in_both(shared.emptied[(item - 1) % kStages]);
#pragma unroll
    for (int tile = 0; tile < kStripTiles; ++tile) {
      before.tiles[tile] = to_operand(sums.tiles[tile]);
    }
  }
  Staging::finish_stores();
}

#endif

template <typename Epilogue>
__global__ void __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ Work work, const __grid_constant__ Epilogue epilogue) {
#ifdef INPHASE_HOPPER_CODE
  Storage& shared = shared_storage<Storage>();
  if (threadIdx.x < kStages) {
    shared.filled[threadIdx.x].init(1);
    shared.emptied[threadIdx.x].init(kPair * kConsumerWarps);
  }
  if (threadIdx.x < kConsumerWarps) {
    shared.fetched[threadIdx.x].init(1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  meet_other_block();
  wait_for_earlier_kernels();
  if (!epilogue.is_wanted()) {
    return;
  }
  run_roles<kStrips>([] {}, [&] { produce(work, epilogue, shared); },
                     [&] { consume(work, epilogue, shared); });
  meet_other_block();  // neither may end while the other can still arrive at its barriers
#endif
}

}  // namespace fused

/// `columns` counts patches.
template <typename Epilogue>
void multiply_fused(const Factors& op, int64_t columns, const Epilogue& epilogue,
                    cudaStream_t stream) {
  using fused::kPair, fused::kPairRows;
  constexpr int64_t kBandBytes = int64_t{12} << 20;
  const int64_t pair_rows = blocks_for(op.rows, kPairRows);
  const int64_t bands = blocks_for(op.rows * op.inputs * int64_t{sizeof(Bf16)}, kBandBytes);
  const fused::Work work = {
      .x = make_panel_map(op.x, op.rows, op.inputs),
      .weight = Epilogue::kWeightMajor == Major::kOuter
                    ? make_panel_map(op.weight, op.outputs, op.inputs)
                    : make_panel_map(op.weight, op.inputs, op.outputs),
      .pair_rows = static_cast<int>(pair_rows),
      .columns = static_cast<int>(columns),
      .band = static_cast<int>(blocks_for(pair_rows, bands)),
      .steps = static_cast<int>(blocks_for(op.inputs, kTile)),
  };
  const int64_t pairs = std::min<int64_t>(pair_rows * columns, multiprocessor_count() / kPair);
  launch_early(fused::gemm_kernel<Epilogue>,
               {dim3(kPair * pairs), fused::kThreads, shared_bytes<fused::Storage>(), kPair},
               stream, work, epilogue);
}

}  // namespace inphase::kernels
