#pragma once

#include <cuda.h>

#include "kernels/barrier.cuh"
#include "kernels/tile_copy.cuh"

// Hopper's TMA loads, and the mbarriers that hand their results from a producer thread to consumer
// warpgroups. Device code here compiles only where INPHASE_HOPPER_CODE is set.
#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define INPHASE_HOPPER_CODE
#endif

namespace inphase::kernels {

/// A TMA tensor map that moves 64x64 blocks as Panels, or only their first `block_rows` rows.
/// Out-of-bounds elements read as zero, and are not written.
CUtensorMap make_panel_map(Input matrix, int64_t rows, int64_t columns, int block_rows = kTile);

/// The full and empty barriers of a ring of kSlots buffers, with one producer and kReaders readers.
template <int kSlots, int kReaders>
class Ring {
 public:
  __device__ void init() {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled_[slot].init(1);
      emptied_[slot].init(kReaders);
    }
  }

  __device__ static int slot(int item) { return item % kSlots; }

  /// Waits until the item's buffer is free, and returns the barrier for its fetches.
  __device__ const Barrier& start_filling(int item, int bytes) {
    if (item >= kSlots) {
      emptied_[slot(item)].wait(item / kSlots - 1);
    }
    filled_[slot(item)].arrive_expecting(bytes);
    return filled_[slot(item)];
  }

  __device__ void await(int item) { filled_[slot(item)].wait(item / kSlots); }

  __device__ void release(int item) { emptied_[slot(item)].arrive(); }

 private:
  Barrier filled_[kSlots];
  Barrier emptied_[kSlots];
};

/// True for one lane of a warp. Unlike a test of the lane's number, this tells the compiler so, and
/// it then keeps a bulk copy's operands in uniform registers.
__device__ inline bool is_elected() {
  int elected = 0;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.b32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected != 0;
}

/// A value that all lanes have in common. The shuffle tells the compiler so, and also stops it from
/// computing the value anew at each use.
template <typename T>
__device__ T warp_uniform(T value) {
  return __shfl_sync(kAllLanes, value, 0);
}

#ifdef INPHASE_HOPPER_CODE

/// An arrival can overtake the thread's own loads from shared memory, and TMA would then overwrite
/// what they have yet to read. So call this before freeing a buffer, unless a finished wgmma has
/// used all those loads.
__device__ inline void finish_reading() {
  publish_to_async();
}

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

__device__ inline void bulk_fetch(Panel& panel, const CUtensorMap& map, int row, int column,
                                  const Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(&panel)),
      "l"(&map), "r"(column), "r"(row), "r"(barrier.address())
      : "memory");
}

/// Fetches N panels side by side.
template <int N>
__device__ void bulk_fetch(Panel (&panels)[N], const CUtensorMap& map, int row, int column,
                           const Barrier& barrier) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    bulk_fetch(panels[i], map, row, column + i * kTile, barrier);
  }
}

/// Prefetches a panel into L2.
__device__ inline void bulk_prefetch(const CUtensorMap& map, int row, int column) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map),
               "r"(column), "r"(row));
}

template <typename T>
__device__ void bulk_fetch(T& shared, const T& global, const Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(&shared)),
      "l"(&global), "n"(sizeof(T)), "r"(barrier.address())
      : "memory");
}

/// Warp specialisation for a block of kConsumers + 1 warpgroups. Thread 0 runs `init`. Then one
/// thread of the last warpgroup runs `produce`, and the other warpgroups run `consume`.
template <int kConsumers, typename Init, typename Produce, typename Consume>
__device__ void run_roles(Init init, Produce produce, Consume consume) {
  // Three warpgroups cannot all have the maximum of registers, so the producer gives up its own.
  constexpr bool kHandOver = kConsumers > 1;
  if (threadIdx.x == 0) {
    init();
  }
  publish_shared();
  // The shuffle tells the compiler that a whole warp takes the same branch.
  if (__shfl_sync(kAllLanes, warpgroup_id(), 0) == kConsumers) {
    if constexpr (kHandOver) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
    }
    if (threadIdx.x % kWarpgroup == 0) {
      produce();
    }
  } else {
    if constexpr (kHandOver) {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
    }
    consume();
  }
}

/// A barrier among some of a block's threads. Number 0 is __syncthreads.
__device__ inline void named_barrier(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

#endif

}  // namespace inphase::kernels
