#pragma once

#include "kernels/tile.cuh"

// Copies between global and shared memory, by all kThreads threads of a block.
namespace inphase::kernels {

inline constexpr int kPanelPieces = kTile * kTile / 8;

/// The block's dynamic shared memory. Launch with `shared_bytes<T>()`.
template <typename T>
__device__ T& shared_storage() {
  extern __shared__ unsigned char raw_shared[];
  const uint32_t padding = (0U - shared_address(raw_shared)) % alignof(T);
  return *reinterpret_cast<T*>(raw_shared + padding);
}

template <typename T>
constexpr size_t shared_bytes() {
  return sizeof(T) + alignof(T);
}

/// Starts copying 16 bytes, or filling them with zeros.
__device__ inline void fetch_piece(void* shared, const void* global, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(valid ? 16 : 0)
               : "memory");
}

/// Fetches 64 columns from `first`, the top left corner. Rows from `rows` on are zeros.
template <int kThreads>
__device__ void fetch_rows(Panel& panel, const Bf16* first, int64_t stride, int rows) {
  const int column = threadIdx.x % 8 * 8;
#pragma unroll
  for (int pass = 0; pass < kPanelPieces / kThreads; ++pass) {
    const int row = pass * (kThreads / 8) + threadIdx.x / 8;
    const bool valid = row < rows;
    fetch_piece(panel.at(row, column), first + (valid ? row : 0) * stride + column, valid);
  }
}

template <int kThreads, typename T>
__device__ void fetch_struct(T& shared, const T& global) {
  constexpr size_t kPieceBytes = sizeof(uint4);
  constexpr size_t kBytes = sizeof(T);
  static_assert(kBytes % kPieceBytes == 0);
  for (int piece = threadIdx.x; static_cast<size_t>(piece) < kBytes / kPieceBytes;
       piece += kThreads) {
    fetch_piece(reinterpret_cast<uint4*>(&shared) + piece,
                reinterpret_cast<const uint4*>(&global) + piece);
  }
}

/// Run by a whole block, or by one warpgroup.
template <int kThreads>
__device__ void store_rows(Bf16* first, int64_t stride, int rows, const Panel& panel) {
  const int column = threadIdx.x % 8 * 8;
#pragma unroll
  for (int pass = 0; pass < kPanelPieces / kThreads; ++pass) {
    const int row = pass * (kThreads / 8) + threadIdx.x % kThreads / 8;
    if (row < rows) {
      *reinterpret_cast<uint4*>(first + row * stride + column) =
          *reinterpret_cast<const uint4*>(panel.at(row, column));
    }
  }
}

/// An async-proxy fence: lets wgmma and TMA see the shared-memory writes that this thread sees.
__device__ inline void publish_to_async() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/// A barrier after which the tensor cores, too, see what the block wrote to shared memory.
__device__ inline void publish_shared() {
  publish_to_async();
  __syncthreads();
}

__device__ inline void end_fetch_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits for all but the latest kPending groups of fetches, in the whole block.
template <int kPending = 0>
__device__ void await_fetches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  publish_shared();
}

/// Calls `fetch(i, stage)` and then `work(i, stage)` for each i below `count`, with fetches running
/// kStages - 1 items ahead. Stages are numbered below kStages.
template <int kStages, typename Fetch, typename Work>
__device__ void run_pipeline(int count, Fetch fetch, Work work) {
  const auto start = [&](int item) {
    if (item < count) {
      fetch(item, item % kStages);
    }
    end_fetch_group();
  };
#pragma unroll 1
  for (int item = 0; item < kStages - 1; ++item) {
    start(item);
  }
#pragma unroll 1
  for (int item = 0; item < count; ++item) {
    if constexpr (kStages == 1) {
      __syncthreads();
      start(item);
      await_fetches();
    } else {
      await_fetches<kStages - 2>();
      start(item + kStages - 1);
    }
    work(item, item % kStages);
  }
}

}  // namespace inphase::kernels
