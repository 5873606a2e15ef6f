#pragma once

#include "kernels/barrier.cuh"
#include "kernels/fp8_strip.cuh"
#include "kernels/tile_copy.cuh"

// A persistent grouped GEMM whose operand rows are gathered by index, for MoE and sparse attention.
// Each block computes 128x256 output tiles ("patches") in turn. One producer warpgroup loads, and
// runs ahead into the next patch while the two consumers store this one. A Problem supplies:
//
//   kLeft, kRight                    the Major of each operand
//   Patch                            an Extent, and whatever else the following need
//   Patch patch(index)               one without rows or without terms is skipped
//   left_source(patch, i)            an index for the left operand's stored row i; it may load
//   left_row(patch, source)          the address at which that row enters the patch
//   right_source, right_row          the same for the right operand
//   finish(patch, row, half, sums)   stores one of a thread's rows, which may lie past the extent
//
// A Problem in FP8 passes each two values off as one of bfloat16, runs on Hopper alone, and adds:
//
//   scales(patch, strip)             a function from a step to its Fp8Scales
//
// One warp on each scheduler issues all the loads, so its instruction count sets the pace. The row
// functions must be short and branch-free, or their loads would serialise.
namespace inphase::kernels {

inline constexpr int kPatchStrips = 2;
inline constexpr int kPatchRows = kPatchStrips * kTile;

/// A patch's M, N and K. A size along an operand's stored rows must be a multiple of 8.
struct Extent {
  int rows;
  int columns;
  int terms;

  __device__ int steps() const { return rows > 0 ? (terms + kTile - 1) / kTile : 0; }
};

/// Zeros that stand in for a missing row of a `kInner` operand.
static __device__ const uint4 kZeroPieces[kStripColumns / 8] = {};
__device__ inline const Bf16* zero_row() {
  return reinterpret_cast<const Bf16*>(kZeroPieces);
}

namespace gathered {

template <typename Problem>
concept InFp8 = requires {
  &Problem::scales;
};

template <typename Patch, int kStages>
struct Storage {
  Panel left[kStages][kPatchStrips];
  Panel right[kStages][kStripTiles];
  Patch patches[kStages];  // for a patch's first step; one without steps ends the work
  Barrier filled[kStages];
  Barrier emptied[kStages];
};

/// Starts copying 16 bytes, or filling them with zeros, if they are `wanted`.
__device__ inline void fetch_if(bool wanted, uint32_t shared, const Bf16* global, bool zeros) {
  asm volatile(
      "{ .reg .pred wanted, zeros; setp.ne.b32 wanted, %2, 0; setp.ne.b32 zeros, %3, 0; "
      "@wanted cp.async.cg.shared.global [%0], [%1], 16, zeros; }" ::"r"(shared),
      "l"(global), "r"(int{wanted}), "r"(int{zeros}));
}

// One thread's share of loading an operand of one patch. Rows and columns past the extent keep
// stale data, which affects no stored result; the K dimension is zero-filled.
inline constexpr int kPasses = kPanelPieces / kWarpgroup;
inline constexpr int kPassBytes = sizeof(Panel) / kPasses;

__device__ inline int own_row(int pass) {
  return pass * (kWarpgroup / 8) + threadIdx.x % kWarpgroup / 8;
}
__device__ inline int own_column() {
  return threadIdx.x % 8 * 8;
}

template <int kPanels, typename SourceOf, typename RowOf>
class OuterFetcher {
 public:
  __device__ OuterFetcher(int size, int terms, SourceOf source_of, RowOf row_of)
      : size_(size), terms_(terms) {
#pragma unroll
    for (int pass = 0; pass < kPanels * kPasses; ++pass) {
      rows_[pass] = row_of(source_of(min(own_row(pass), size - 1))) + own_column();
    }
  }

  __device__ void fetch(uint32_t first_piece, int first_term) const {
    const bool past_the_end = first_term + own_column() >= terms_;
#pragma unroll
    for (int pass = 0; pass < kPanels * kPasses; ++pass) {
      fetch_if(own_row(pass) < size_, first_piece + pass * kPassBytes, rows_[pass] + first_term,
               past_the_end);
    }
  }

 private:
  const Bf16* rows_[kPanels * kPasses];
  int size_;
  int terms_;
};

/// Loads its row indices one step ahead.
template <int kPanels, typename SourceOf, typename RowOf>
class InnerFetcher {
 public:
  __device__ InnerFetcher(int size, int terms, SourceOf source_of, RowOf row_of)
      : size_(size), terms_(terms), source_of_(source_of), row_of_(row_of) {
    look_up(0);
  }

  __device__ void fetch(uint32_t first_piece, int first_term) {
    const Bf16* rows[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      rows[pass] = row_of_(sources_[pass]) + own_column();
    }
    look_up(first_term + kTile);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        fetch_if(panel * kTile + own_column() < size_,
                 first_piece + (panel * kPasses + pass) * kPassBytes, rows[pass] + panel * kTile,
                 first_term + own_row(pass) >= terms_);
      }
    }
  }

 private:
  __device__ void look_up(int first_term) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sources_[pass] = source_of_(min(first_term + own_row(pass), terms_ - 1));
    }
  }

  int sources_[kPasses];
  int size_;
  int terms_;
  SourceOf source_of_;
  RowOf row_of_;
};

template <Major kMajor, int kPanels, typename SourceOf, typename RowOf>
__device__ auto make_fetcher(int size, int terms, SourceOf source_of, RowOf row_of) {
  using Fetcher =
      std::conditional_t<kMajor == Major::kOuter, OuterFetcher<kPanels, SourceOf, RowOf>,
                         InnerFetcher<kPanels, SourceOf, RowOf>>;
  return Fetcher(size, terms, source_of, row_of);
}

template <typename Problem, typename Patch, int kStages>
__device__ void produce(const Problem& problem, int patches, Storage<Patch, kStages>& shared) {
  const uint32_t first_left = shared_address(shared.left[0][0].at(own_row(0), own_column()));
  const uint32_t first_right = shared_address(shared.right[0][0].at(own_row(0), own_column()));
  unsigned item = 0;
  const auto fill = [&](const Patch* news, const auto& fetch) {
    const unsigned stage = item % kStages;
    if (item >= kStages) {
      shared.emptied[stage].wait(static_cast<int>(item / kStages - 1));
    }
    fetch(stage);
    shared.filled[stage].arrive_after_fetches();
    if (threadIdx.x % kWarpgroup == 0) {
      if (news != nullptr) {
        shared.patches[stage] = *news;
      }
      shared.filled[stage].arrive();
    }
    ++item;
  };
  for (int index = blockIdx.x; index < patches; index += gridDim.x) {
    const Patch patch = problem.patch(index);
    if (patch.steps() == 0) {
      continue;
    }
    auto left = make_fetcher<Problem::kLeft, kPatchStrips>(
        patch.rows, patch.terms, [&](int i) { return problem.left_source(patch, i); },
        [&](int source) { return problem.left_row(patch, source); });
    auto right = make_fetcher<Problem::kRight, kStripTiles>(
        patch.columns, patch.terms, [&](int i) { return problem.right_source(patch, i); },
        [&](int source) { return problem.right_row(patch, source); });
#pragma unroll 1
    for (int term = 0; term < patch.terms; term += kTile) {
      fill(term == 0 ? &patch : nullptr, [&](unsigned stage) {
        left.fetch(first_left + stage * sizeof(shared.left[0]), term);
        right.fetch(first_right + stage * sizeof(shared.right[0]), term);
      });
    }
  }
  const Patch none = {};
  fill(&none, [](unsigned /*stage*/) {});
  asm volatile("cp.async.wait_all;" ::: "memory");
}

/// Lane 0 reads and broadcasts the value, since that lane later releases the stage. The shuffles
/// also tell the compiler that the value is warp-uniform.
template <typename T>
__device__ T read_by_first_lane(const T& shared) {
  constexpr int kWords = sizeof(T) / sizeof(int);
  int words[kWords] = {};
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    if (lane_id() == 0) {
      words[i] = reinterpret_cast<const int*>(&shared)[i];
    }
    words[i] = __shfl_sync(kAllLanes, words[i], 0);
  }
  T value;
  memcpy(&value, words, sizeof(T));
  return value;
}

template <typename Mma, typename Problem, typename Patch, int kStages>
__device__ void consume(const Problem& problem, int strip, Storage<Patch, kStages>& shared) {
  const auto await = [&](unsigned item) {
    shared.filled[item % kStages].wait(static_cast<int>(item / kStages));
  };
  const auto release = [&](unsigned item) {
    __syncwarp();
    if (lane_id() == 0) {
      shared.emptied[item % kStages].arrive();
    }
  };
  for (unsigned item = 0;;) {
    await(item);
    const Patch patch = read_by_first_lane(shared.patches[item % kStages]);
    const int steps = patch.steps();
    if (steps == 0) {
      return;
    }
    if (strip * kTile >= patch.rows) {
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++item) {
        await(item);
        release(item);
      }
      continue;
    }
    Strip sums = {};
    if constexpr (InFp8<Problem>) {
      const auto scales_of = problem.scales(patch, strip);
      Fp8Scales next = scales_of(0);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++item) {
        const Fp8Scales scales = next;
        next = scales_of(min(step + 1, steps - 1));
        await(item);
        publish_to_async();
        add_fp8_products(sums, shared.left[item % kStages][strip], shared.right[item % kStages],
                         scales);
        release(item);
      }
    } else {
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ++item) {
        await(item);
        publish_to_async();
        Mma::template add<Problem::kLeft, Problem::kRight>(sums, shared.left[item % kStages][strip],
                                                           shared.right[item % kStages]);
        Mma::template wait<1>(sums);
        if (step > 0) {
          release(item - 1);
        }
      }
      Mma::template wait<0>(sums);
      release(item - 1);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      problem.finish(patch, strip * kTile + Tile::row_of_half(half), half, sums);
    }
  }
}

inline constexpr int kThreads = (kPatchStrips + 1) * kWarpgroup;

template <typename Problem, typename Mma, int kStages>
__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(Problem problem, int patches) {
  auto& shared = shared_storage<Storage<typename Problem::Patch, kStages>>();
  if (threadIdx.x < kStages) {
    shared.filled[threadIdx.x].init(kWarpgroup + 1);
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
    consume<Mma>(problem, role, shared);
  }
}

}  // namespace gathered

template <typename Problem>
void multiply_gathered(const Problem& problem, int64_t patches, cudaStream_t stream) {
  using gathered::kThreads, gathered::gemm_kernel, gathered::Storage;
  using Patch = Problem::Patch;
  const dim3 blocks(std::min<int64_t>(patches, multiprocessor_count()));
  if (use_hopper_kernels()) {
    launch(gemm_kernel<Problem, HopperStripMma, 4>,
           {blocks, kThreads, shared_bytes<Storage<Patch, 4>>()}, stream, problem,
           static_cast<int>(patches));
  } else if constexpr (!gathered::InFp8<Problem>) {
    launch(gemm_kernel<Problem, PortableStripMma, 2>,
           {blocks, kThreads, shared_bytes<Storage<Patch, 2>>()}, stream, problem,
           static_cast<int>(patches));
  }
}

}  // namespace inphase::kernels
