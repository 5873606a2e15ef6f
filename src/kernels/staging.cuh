#pragma once

#include "kernels/tma.cuh"

// How a warp of an epilogue moves its 16 rows of a tile between registers and global memory. They
// pass through shared memory, from where TMA takes them while the warp goes on.
namespace inphase::kernels {

inline constexpr int kWarpRows = 16;

/// The tensor map of a matrix that `Staging` loads or stores.
inline CUtensorMap make_staging_map(Input matrix, int64_t rows, int64_t columns) {
  return make_panel_map(matrix, rows, columns, kWarpRows);
}
inline CUtensorMap make_staging_map(Output matrix, int64_t rows, int64_t columns) {
  return make_staging_map(Input{matrix.data, matrix.stride}, rows, columns);
}

/// A warp's two 16x64 blocks of shared memory. Every `row` is the first of its warpgroup's tile.
class Staging {
 public:
  static constexpr int kBlocks = 2;
  static constexpr int kSlices = 4;  // of a block, each of 16 columns: 4 registers for a thread

  __device__ Staging(Panel (&panels)[kBlocks], Barrier& fetched)
      : panels_(panels), fetched_(fetched), own_row_(warp_uniform(warp_id()) % 4 * kWarpRows) {}

  /// Waits until earlier stores have read both blocks.
  __device__ static void reclaim() {
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
    __syncwarp();
  }

  /// Starts filling each reclaimed block from a matrix of its own.
  __device__ void fetch(const CUtensorMap (&maps)[kBlocks], int row, int column) {
    if (is_elected()) {
      fetched_.arrive_expecting(kBlocks * kWarpRows * kTile * sizeof(Bf16));
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        asm volatile(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
            ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(address(block)),
            "l"(&maps[block]), "r"(column), "r"(row + own_row_), "r"(fetched_.address()),
            "l"(evict_first())
            : "memory");
      }
    }
  }

  /// `count` is that of the warp's earlier fetches, or has the same parity.
  __device__ void await_fetch(int count) {
    fetched_.wait(count);
  }

  __device__ void read(int block, int slice, uint32_t* pairs) const {
    load_8x8s<false>(pairs, place(block, slice));
  }

  __device__ void write(int block, int slice, const uint32_t* pairs) {
    store_8x8s(place(block, slice), pairs);
  }

  /// Starts storing a block that was written.
  __device__ void send(int block, const CUtensorMap& map, int row, int column) {
    publish_to_async();
    __syncwarp();
    if (is_elected()) {
      asm volatile(
          "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint "
          "[%0, {%1, %2}], [%3], %4;" ::"l"(&map),
          "r"(column), "r"(row + own_row_), "r"(address(block)), "l"(evict_first())
          : "memory");
      asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    }
  }

  /// Writes a whole reclaimed block, and sends it.
  __device__ void store(int block, const CUtensorMap& map, int row, int column,
                        const Operand& values) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      write(block, slice, values.pairs + 4 * slice);
    }
    send(block, map, row, column);
  }

  __device__ static void finish_stores() {
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  }

 private:
  __device__ uint32_t address(int block) const {
    return shared_address(panels_[block].at(own_row_, 0));
  }

  __device__ Bf16* place(int block, int slice) const {
    return panels_[block].at(own_row_ + lane_id() % 16, slice * 16 + lane_id() / 16 * 8);
  }

  Panel (&panels_)[kBlocks];
  Barrier& fetched_;
  int own_row_;
};

}  // namespace inphase::kernels
