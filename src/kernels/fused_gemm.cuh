#pragma once

#include "kernels/fused_gemm.h"
#include "kernels/strip.cuh"
#include "kernels/tma.cuh"

// A persistent Hopper GEMM, x * weight', with a fused epilogue. Each block computes 128x256 output
// tiles ("patches") in turn. The two blocks of a cluster take vertically adjacent patches, and each
// multicasts half of the weight's rows to both. The epilogue supplies:
//
//   bool is_wanted()                 if not, the kernel ends at once
//   int weight_row(column, half)     the first of 128, for that half of the patches in a column
//   Start start(row)                 per-thread values to load ahead of the epilogue
//   operator()(sums, start, row, column, writer)      for the strip that begins at `row`
//
// An epilogue of the backward pass multiplies by the weight untransposed, and has inputs of its
// own. They follow a patch's operands through the pipeline, a stage for each of a strip's tiles. It
// sets `kGoesBack`, and in place of the last supplies:
//
//   const CUtensorMap& input(which)  two matrices of the result's shape
//   operator()(sums, first input, second input, row, first column, writer)      for one tile
namespace inphase::kernels {

inline constexpr int kWarpRows = 16;

inline CUtensorMap make_result_map(Output result, int64_t rows, int64_t columns) {
  return make_panel_map({result.data, result.stride}, rows, columns, kWarpRows);
}

namespace fused {

inline constexpr int kStrips = 2;
inline constexpr int kPair = 2;
inline constexpr int kPairRows = kPair * kStrips * kTile;
inline constexpr int kStages = 4;
inline constexpr int kThreads = (kStrips + 1) * kWarpgroup;

struct Storage {
  Panel left[kStages][kStrips];
  Panel right[kStages][kStripTiles];
  Panel results[kStrips][2];
  Barrier filled[kStages];
  Barrier emptied[kStages];
};

template <typename Epilogue>
concept GoesBack = Epilogue::kGoesBack;

/// The tile scheduler. Pairs of patches sweep down a band of x that fits in L2, then move right.
struct Work {
  CUtensorMap x;
  CUtensorMap weight;
  int pair_rows;
  int columns;
  int band;
  int steps;

  /// Calls `visit(first row, column)` for this block's patches.
  template <typename Visit>
  __device__ void for_own_patches(Visit visit) const {
#pragma unroll 1
    for (int index = blockIdx.x / kPair; index < pair_rows * columns; index += gridDim.x / kPair) {
      const int top = index / (band * columns) * band;
      const int height = min(band, pair_rows - top);
      const int within = index - top * columns;
      const int row = (top + within % height) * kPairRows + blockIdx.x % kPair * kStrips * kTile;
      visit(row, within / height);
    }
  }
};

#ifdef INPHASE_HOPPER_CODE

/// Stores a warp's 16 rows of each tile to global memory, asynchronously by TMA.
class Writer {
 public:
  __device__ explicit Writer(Panel (&buffers)[2]) : buffers_(buffers) {}

  /// `row` is the strip's first row.
  __device__ void store(const CUtensorMap& map, int row, int column, const Operand& values) {
    Panel& buffer = buffers_[stored_++ % 2];
    const int own_row = warp_id() % 4 * kWarpRows;
    asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
    __syncwarp();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      store_8x8s(buffer.at(own_row + lane_id() % 16, step * 16 + lane_id() / 16 * 8),
                 values.pairs + 4 * step);
    }
    publish_to_async();
    __syncwarp();
    if (lane_id() == 0) {
      asm volatile(
          "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
          "r"(column), "r"(row + own_row), "r"(shared_address(buffer.at(own_row, 0)))
          : "memory");
      asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    }
  }

  __device__ static void finish() {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  }

 private:
  Panel (&buffers_)[2];
  unsigned stored_ = 0;
};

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
  const int half = blockIdx.x % kPair;
  unsigned item = 0;
  const auto start_filling = [&](int panels) {
    const unsigned stage = item % kStages;
    if (item >= kStages) {
      shared.emptied[stage].wait(static_cast<int>(item / kStages - 1));
    }
    ++item;
    shared.filled[stage].arrive_expecting(panels * static_cast<int>(sizeof(Panel)));
    return stage;
  };
  work.for_own_patches([&](int row, int column) {
    const int weight_row = epilogue.weight_row(column, half);
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step) {
      const unsigned stage = start_filling(kStrips + kStripTiles);
      const Barrier& filled = shared.filled[stage];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int output = weight_row + i * kTile;
        fetch_for_both(shared.right[stage][2 * half + i], work.weight,
                       GoesBack<Epilogue> ? step * kTile : output,
                       GoesBack<Epilogue> ? output : step * kTile, filled);
        bulk_fetch(shared.left[stage][i], work.x, row + i * kTile, step * kTile, filled);
      }
    }
    if constexpr (GoesBack<Epilogue>) {
#pragma unroll 1
      for (int tile = 0; tile < kStripTiles; ++tile) {
        const unsigned stage = start_filling(2 * kStrips);
#pragma unroll
        for (int i = 0; i < 2 * kStrips; ++i) {
          bulk_fetch(shared.right[stage][i], epilogue.input(i % 2), row + i / 2 * kTile,
                     column * kStripColumns + tile * kTile, shared.filled[stage]);
        }
      }
    }
  });
}

template <typename Epilogue>
__device__ void consume(const Work& work, const Epilogue& epilogue, Storage& shared) {
  const int strip = __shfl_sync(kAllLanes, warpgroup_id(), 0);
  Writer writer(shared.results[strip]);
  unsigned item = 0;
  work.for_own_patches([&](int patch_row, int column) {
    const int row = patch_row + strip * kTile;
    [[maybe_unused]] const auto start = epilogue.start(row);
    Strip sums = {};
#pragma unroll 1
    for (int step = 0; step < work.steps; ++step, ++item) {
      const unsigned stage = item % kStages;
      shared.filled[stage].wait(static_cast<int>(item / kStages));
      HopperStripMma::add<Major::kOuter, GoesBack<Epilogue> ? Major::kInner : Major::kOuter>(
          sums, shared.left[stage][strip], shared.right[stage]);
      HopperStripMma::wait<1>(sums);
      if (step > 0) {
        arrive_in_both(shared.emptied[(item - 1) % kStages]);
      }
    }
    HopperStripMma::wait<0>(sums);
    arrive_in_both(shared.emptied[(item - 1) % kStages]);
    if constexpr (GoesBack<Epilogue>) {
#pragma unroll
      for (int tile = 0; tile < kStripTiles; ++tile, ++item) {
        const unsigned stage = item % kStages;
        shared.filled[stage].wait(static_cast<int>(item / kStages));
        const Operand first = load_operand(shared.right[stage][2 * strip]);
        const Operand second = load_operand(shared.right[stage][2 * strip + 1]);
        publish_to_async();  // orders these reads before the next fetch into the stage
        arrive_in_both(shared.emptied[stage]);
        epilogue(sums.tiles[tile], first, second, row, column * kStripColumns + tile * kTile,
                 writer);
      }
    } else {
      epilogue(sums, start, row, column, writer);
    }
  });
  Writer::finish();
}

#endif

template <typename Epilogue>
__global__ void __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ Work work, const __grid_constant__ Epilogue epilogue) {
#ifdef INPHASE_HOPPER_CODE
  Storage& shared = shared_storage<Storage>();
  if (threadIdx.x < kStages) {
    shared.filled[threadIdx.x].init(1);
    shared.emptied[threadIdx.x].init(kPair * kStrips * kWarpgroup / kWarp);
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
      .weight = fused::GoesBack<Epilogue> ? make_panel_map(op.weight, op.inputs, op.outputs)
                                          : make_panel_map(op.weight, op.outputs, op.inputs),
      .pair_rows = static_cast<int>(pair_rows),
      .columns = static_cast<int>(columns),
      .band = static_cast<int>(blocks_for(pair_rows, bands)),
      .steps = static_cast<int>(blocks_for(op.inputs, kTile)),
  };
  const int64_t pairs = std::min<int64_t>(pair_rows * columns, multiprocessor_count() / kPair);
  launch(fused::gemm_kernel<Epilogue>,
         {dim3(kPair * pairs), fused::kThreads, shared_bytes<fused::Storage>(), kPair}, stream,
         work, epilogue);
}

}  // namespace inphase::kernels
