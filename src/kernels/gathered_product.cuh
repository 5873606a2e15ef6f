#pragma once

#include "kernels/barrier.cuh"
#include "kernels/strip.cuh"
#include "kernels/tile_copy.cuh"

// Many matrix products whose factors' rows may lie anywhere, as experts and sparse attention have
// them. Each block takes 128x256 patches of the results in turn. One warpgroup fetches, and runs
// on into the next patch while the other two store this one. A Problem supplies:
//
//   kLeft, kRight                    the Major of each factor
//   Patch                            an Extent, and whatever else the following need
//   Patch patch(int64_t index)       one without rows or without terms is skipped
//   left_row(patch, i), right_row    where a factor's stored row i enters the patch; null for zeros
//   finish(patch, row, half, sums)   stores one of a thread's rows, which may lie past the extent
namespace inphase::kernels {

inline constexpr int kPatchStrips = 2;
inline constexpr int kPatchRows = kPatchStrips * kTile;

/// A size along a factor's stored rows must be a multiple of 8.
struct Extent {
  int rows;
  int columns;
  int terms;

  __device__ int steps() const { return rows > 0 ? (terms + kTile - 1) / kTile : 0; }
};

namespace gathered {

template <int kStages>
struct Storage {
  Panel left[kStages][kPatchStrips];
  Panel right[kStages][kStripTiles];
  Barrier filled[kStages];
  Barrier emptied[kStages];
};

/// One thread's part in fetching a factor of one patch.
template <Major kMajor, int kPanels>
class Fetcher {
 public:
  template <typename RowAt>
  __device__ Fetcher(int size, int terms, RowAt row_at) : size_(size), terms_(terms) {
    if constexpr (kMajor == Major::kOuter) {
#pragma unroll
      for (int pass = 0; pass < kRows; ++pass) {
        rows_[pass] = row(pass) < size ? row_at(row(pass)) : nullptr;
      }
    }
  }

  /// Apart from `fetch`, so that looking the rows up overlaps the wait for a free stage.
  template <typename RowAt>
  __device__ void locate(int first_term, RowAt row_at) {
    if constexpr (kMajor == Major::kInner) {
#pragma unroll
      for (int pass = 0; pass < kRows; ++pass) {
        const int term = first_term + row(pass);
        rows_[pass] = term < terms_ ? row_at(term) : nullptr;
      }
    }
  }

  /// Panels past the extent keep what they held, which reaches no stored result.
  __device__ void fetch(Panel (&panels)[kPanels], int first_term) const {
    const int own_column = threadIdx.x % 8 * 8;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (panel * kTile >= size_) {
        continue;
      }
      const int column = own_column + (kMajor == Major::kOuter ? first_term : panel * kTile);
      const bool inside = column < (kMajor == Major::kOuter ? terms_ : size_);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const Bf16* source = rows_[kMajor == Major::kOuter ? panel * kPasses + pass : pass];
        fetch_piece(panels[panel].at(row(pass), own_column), source + column,
                    inside && source != nullptr);
      }
    }
  }

 private:
  static constexpr int kPasses = kPanelPieces / kWarpgroup;
  static constexpr int kRows = kMajor == Major::kOuter ? kPanels * kPasses : kPasses;

  __device__ static int row(int pass) {
    return pass * (kWarpgroup / 8) + threadIdx.x % kWarpgroup / 8;
  }

  const Bf16* rows_[kRows];
  int size_;
  int terms_;
};

template <typename Problem, int kStages>
__device__ void produce(const Problem& problem, int64_t patches, Storage<kStages>& shared) {
  unsigned item = 0;
  for (int64_t index = blockIdx.x; index < patches; index += gridDim.x) {
    const auto patch = problem.patch(index);
    if (patch.steps() == 0) {
      continue;
    }
    const auto left_row = [&](int i) { return problem.left_row(patch, i); };
    const auto right_row = [&](int i) { return problem.right_row(patch, i); };
    Fetcher<Problem::kLeft, kPatchStrips> left(patch.rows, patch.terms, left_row);
    Fetcher<Problem::kRight, kStripTiles> right(patch.columns, patch.terms, right_row);
    for (int term = 0; term < patch.terms; term += kTile, ++item) {
      const unsigned stage = item % kStages;
      left.locate(term, left_row);
      right.locate(term, right_row);
      if (item >= kStages) {
        shared.emptied[stage].wait(static_cast<int>(item / kStages - 1));
      }
      left.fetch(shared.left[stage], term);
      right.fetch(shared.right[stage], term);
      shared.filled[stage].arrive_after_fetches();
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

template <typename Mma, typename Problem, int kStages>
__device__ void consume(const Problem& problem, int64_t patches, int strip,
                        Storage<kStages>& shared) {
  const auto await = [&](unsigned item) {
    shared.filled[item % kStages].wait(static_cast<int>(item / kStages));
  };
  const auto release = [&](unsigned item) {
    __syncwarp();
    if (lane_id() == 0) {
      shared.emptied[item % kStages].arrive();
    }
  };
  unsigned item = 0;
  for (int64_t index = blockIdx.x; index < patches; index += gridDim.x) {
    const auto patch = problem.patch(index);
    const int steps = __shfl_sync(kAllLanes, patch.steps(), 0);
    if (steps == 0 || strip * kTile >= __shfl_sync(kAllLanes, patch.rows, 0)) {
      for (int step = 0; step < steps; ++step, ++item) {
        await(item);
        release(item);
      }
      continue;
    }
    Strip sums = {};
    for (int step = 0; step < steps; ++step, ++item) {
      await(item);
      Mma::template add<Problem::kLeft, Problem::kRight>(sums, shared.left[item % kStages][strip],
                                                         shared.right[item % kStages]);
      Mma::template wait<1>(sums);
      if (step > 0) {
        release(item - 1);
      }
    }
    Mma::template wait<0>(sums);
    release(item - 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      problem.finish(patch, strip * kTile + Tile::row_of_half(half), half, sums);
    }
  }
}

inline constexpr int kThreads = (kPatchStrips + 1) * kWarpgroup;

template <typename Problem, typename Mma, int kStages>
__global__ void __launch_bounds__(kThreads, 1) product_kernel(Problem problem, int64_t patches) {
  auto& shared = shared_storage<Storage<kStages>>();
  if (threadIdx.x < kStages) {
    shared.filled[threadIdx.x].init(kWarpgroup);
    shared.emptied[threadIdx.x].init(kPatchStrips * kWarpgroup / kWarp);
  }
  __syncthreads();
  wait_for_earlier_kernels();
  // The shuffle tells the compiler that a whole warp takes the same branch.
  const int role = __shfl_sync(kAllLanes, warpgroup_id(), 0);
  if (role == kPatchStrips) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("setmaxnreg.dec.sync.aligned.u32 104;");
#endif
    produce(problem, patches, shared);
  } else {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("setmaxnreg.inc.sync.aligned.u32 200;");
#endif
    consume<Mma>(problem, patches, role, shared);
  }
}

}  // namespace gathered

template <typename Problem>
void multiply_gathered(const Problem& problem, int64_t patches, cudaStream_t stream) {
  using gathered::kThreads, gathered::product_kernel, gathered::Storage;
  const dim3 blocks(std::min<int64_t>(patches, multiprocessor_count()));
  if (use_hopper_kernels()) {
    launch(product_kernel<Problem, HopperStripMma, 4>,
           {blocks, kThreads, shared_bytes<Storage<4>>()}, stream, problem, patches);
  } else {
    launch(product_kernel<Problem, PortableStripMma, 2>,
           {blocks, kThreads, shared_bytes<Storage<2>>()}, stream, problem, patches);
  }
}

}  // namespace inphase::kernels
