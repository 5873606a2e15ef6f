// A block multiplies 192 rows of the weight with up to N rows of x. Each of three warpgroups widens
// the codes of 64 rows while the others' MMAs run, and all read the same panels of x. Two more
// warps fetch the codes and x, each into a ring of its own. The blocks of a cluster split the inner
// dimension, and add up their sums through each other's shared memory.

#include <cooperative_groups.h>

#include "kernels/byte_map.cuh"
#include "kernels/code_panel.cuh"

namespace inphase::kernels {
namespace {

constexpr int kWarpgroups = 3;
constexpr int kBlockOutputs = kWarpgroups * kTile;
constexpr int kConsumers = kWarpgroups * kWarpgroup;
constexpr int kThreads = kConsumers + 2 * kWarp;
constexpr int kSlots = 4;
constexpr int kMostParts = 8;  // a portable cluster's blocks

template <int N>
union alignas(1024) Storage {
  struct {
    uint8_t x[kSlots][N * kPanelBytes];
    uint8_t codes[kSlots][kBlockOutputs * kPanelBytes];
  } slots;
  float sums[N][kBlockOutputs + 4];  // the padding avoids bank conflicts
};

struct Rings {
  Ring<kSlots, kConsumers> x;
  Ring<kSlots, kConsumers> codes;
};

struct Plan {
  CUtensorMap codes;
  CUtensorMap x;
  int weight_rows;
  int parts;       // of the inner dimension, which are a cluster's blocks
  int stages;      // panels of codes in a row of the weight
  int scale_bits;  // the logarithm of the runs of 32 columns that share a scale
};

#ifdef INPHASE_HOPPER_CODE

struct BlockShare {
  int part;
  int first_row;  // of x
  int rows;       // 0 if the block has nothing to do
  int first_output;
  int first_weight_row;
  int first_stage;
  int stages;
};

/// Blocks that read the same part of the weight are neighbours, so that it stays in the L2 cache.
template <int N>
__device__ BlockShare share_of_dense_block(const WideningGemm& op, const Plan& plan) {
  const int part = static_cast<int>(blockIdx.x) % plan.parts;
  const int first_row = static_cast<int>(blockIdx.x) / plan.parts * N;
  const int first_output = static_cast<int>(blockIdx.y) * kBlockOutputs;
  const int first_stage = part * plan.stages / plan.parts;
  return {part,
          first_row,
          min(op.rows - first_row, N),
          first_output,
          first_output,
          first_stage,
          (part + 1) * plan.stages / plan.parts - first_stage};
}

/// Each expert's copies are cut into blocks of N, which `blockIdx.y` counts. A warp looks through
/// 32 experts at a time.
template <int N>
__device__ BlockShare share_of_expert_block(const WideningGemm& op, const Plan& plan) {
  const int first_output = static_cast<int>(blockIdx.x) * kBlockOutputs;
  int block = static_cast<int>(blockIdx.y);
  wait_without_starting_next();
  for (int first = 0; first < op.experts; first += kWarp) {
    const int start = __ldcg(op.starts + min(first + lane_id(), op.experts));
    const int end = __ldcg(op.starts + min(first + lane_id() + 1, op.experts));
    const int own_blocks = (end - start + N - 1) / N;
    const auto through_own = static_cast<int>(warp_running_sum(static_cast<float>(own_blocks)));
    if (const unsigned later = __ballot_sync(kAllLanes, block < through_own); later != 0) {
      const int lane = __ffs(later) - 1;
      const int first_row =
          __shfl_sync(kAllLanes, start + (block - through_own + own_blocks) * N, lane);
      return {.first_row = first_row,
              .rows = min(__shfl_sync(kAllLanes, end, lane) - first_row, N),
              .first_output = first_output,
              .first_weight_row = (first + lane) * op.outputs + first_output,
              .stages = plan.stages};
    }
    block -= __shfl_sync(kAllLanes, through_own, kWarp - 1);
  }
  return {};
}

__device__ void fetch_panel(uint8_t* slot, const CUtensorMap& map, int row, int panel,
                            const Barrier& barrier) {
  bulk_fetch(*reinterpret_cast<Panel*>(slot), map, row, panel * kPanelBytes, barrier);
}

/// The scales of a thread's two rows of the weight, fetched a stage ahead. The four lanes that
/// share those rows take the runs of columns in turn.
template <typename Codec>
class ScaleReader {
 public:
  using Scale = Codec::Scale;

  __device__ ScaleReader(const WideningGemm& op, const Plan& plan, int first_row, int stage)
      : run_(stage * kCoveredRuns<Codec> + lane_id() % 4),
        last_run_(op.weight.columns / kRunColumns - 1),
        bits_(plan.scale_bits) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(first_row + Tile::row_of_half(half), plan.weight_rows - 1);
      rows_[half] =
          reinterpret_cast<const Scale*>(op.weight.scales.row(row / op.weight.block_rows));
    }
    advance();
  }

  __device__ void advance() {
#pragma unroll
    for (int i = 0; i < kLaneRuns; ++i, run_ += 4) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        present_[i][half] = next_[i][half];
        next_[i][half] = __ldg(rows_[half] + (min(run_, last_run_) >> bits_));
      }
    }
  }

  __device__ Scale of(int run, int half) const {
    return static_cast<Scale>(__shfl_sync(kAllLanes, +present_[run / 4][half], run % 4, 4));
  }

 private:
  static constexpr int kLaneRuns = kCoveredRuns<Codec> / 4;

  const Scale* rows_[2];
  int run_;
  int last_run_;
  int bits_;
  Scale present_[kLaneRuns][2];
  Scale next_[kLaneRuns][2] = {};
};

template <int N, typename Codec>
__device__ void multiply(const WideningGemm& op, const Plan& plan, const BlockShare& share,
                         Storage<N>& storage, Rings& rings, Floats<N / 2>& sums) {
  ScaleReader<Codec> scales(op, plan, share.first_weight_row + warpgroup_id() * kTile,
                            share.first_stage);
  const uint32_t first_codes = shared_address(storage.slots.codes) + warpgroup_id() * sizeof(Panel);
  const uint32_t first_x = warp_uniform(describe_panel(shared_address(storage.slots.x)));
  pin(sums);
  __builtin_assume(share.stages > 0);
#pragma unroll 1
  for (int stage = 0; stage < share.stages; ++stage) {
    const CodePanel<Codec> codes(first_codes +
                                 rings.codes.slot(stage) * sizeof(storage.slots.codes[0]));
    scales.advance();
    rings.codes.await(stage);
#pragma unroll
    for (int panel = 0; panel < kCoveredPanels<Codec>; ++panel) {
      const auto scale_of = [&](int run, int half) {
        return scales.of(panel * kPanelRuns + run, half);
      };
      const typename Codec::Scale own[kPanelRuns][2] = {{scale_of(0, 0), scale_of(0, 1)},
                                                        {scale_of(1, 0), scale_of(1, 1)}};
      uint32_t fragments[kTile / 16][4];
      codes.widen(
          panel, [&](int run, int half) { return own[run][half]; }, fragments);
      const int item = stage * kCoveredPanels<Codec> + panel;
      rings.x.await(item);
      add_widened<N>(sums, fragments,
                     first_x + rings.x.slot(item) * (N * kPanelBytes / kDescriptorUnit));
      rings.x.release(item);
    }
    rings.codes.release(stage);
  }
  pin(sums);
}

/// Each block of a cluster adds up some of the rows, in the order of the parts.
template <int N>
__device__ void store_sums(const WideningGemm& op, const Plan& plan, const BlockShare& share,
                           Storage<N>& storage, Output out) {
  constexpr int kAcross = kBlockOutputs / 4;
  constexpr int kDown = kThreads / kAcross;
  const int column = threadIdx.x % kAcross * 4;
  const int output = share.first_output + column;
  const bool takes_part = output < op.outputs && threadIdx.x < kDown * kAcross;
  const int rows = takes_part ? share.rows : 0;
#pragma unroll 4
  for (int own = share.part * kDown + threadIdx.x / kAcross; own < rows;
       own += plan.parts * kDown) {
    const int row = share.first_row + own;
    Floats<4> sums = op.addend.data != nullptr ? load<4>(op.addend.row(row) + output) : Floats<4>{};
#pragma unroll
    for (int part = 0; part < kMostParts; ++part) {
      if (part < plan.parts) {
        const Floats<4> terms = load<4>(
            cooperative_groups::cluster_group::map_shared_rank(&storage.sums[own][column], part));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          sums[i] += terms[i];
        }
      }
    }
    store(out.row(row) + output, sums);
  }
}

#endif

template <int N, typename Codec>
__global__ void __launch_bounds__(kThreads, 1)
    widening_gemm_kernel(const __grid_constant__ WideningGemm op, const __grid_constant__ Plan plan,
                         Output out) {
#ifdef INPHASE_HOPPER_CODE
  __shared__ Rings rings;
  auto& storage = shared_storage<Storage<N>>();
  start_next_kernel();
  const BlockShare share =
      op.starts == nullptr ? share_of_dense_block<N>(op, plan) : share_of_expert_block<N>(op, plan);
  if (share.rows == 0) {
    return;
  }
  if (threadIdx.x == 0) {
    rings.x.init();
    rings.codes.init();
  }
  publish_shared();

  const int warp = warp_uniform(warp_id());
  if (warp < kConsumers / kWarp) {
    Floats<N / 2> sums = {};
    multiply<N, Codec>(op, plan, share, storage, rings, sums);
    named_barrier(1, kConsumers);  // the sums take the rings' place
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      storage.sums[Tile::column(i)][warpgroup_id() * kTile + Tile::row(i)] = sums[i];
    }
  } else if (warp == kConsumers / kWarp) {
    if (is_elected()) {
      for (int stage = 0; stage < share.stages; ++stage) {
        auto& slot = storage.slots.codes[rings.codes.slot(stage)];
        fetch_panel(slot, plan.codes, share.first_weight_row, share.first_stage + stage,
                    rings.codes.start_filling(stage, sizeof(slot)));
      }
    }
  } else if (is_elected()) {
    prefetch_map(plan.x);
    wait_without_starting_next();
    for (int item = 0; item < share.stages * kCoveredPanels<Codec>; ++item) {
      auto& slot = storage.slots.x[rings.x.slot(item)];
      fetch_panel(slot, plan.x, share.first_row, share.first_stage * kCoveredPanels<Codec> + item,
                  rings.x.start_filling(item, sizeof(slot)));
    }
  }
  __syncwarp();
  wait_without_starting_next();
  plan.parts > 1 ? cooperative_groups::cluster_group::sync() : __syncthreads();
  store_sums(op, plan, share, storage, out);
  if (plan.parts > 1) {  // no block may end while another reads its sums
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }
#endif
}

/// The split that should end soonest. Times are in units of a panel of x, and fit measurements.
int parts_for(int64_t tiles, int stages, int stage_panels) {
  const auto time_of = [&](int parts) {
    // A cluster lies within one group of SMs, and an H100 has seven groups of 16 to 18.
    const int clusters =
        parts <= 2 ? multiprocessor_count() / parts : multiprocessor_count() / 18 * (16 / parts);
    const int start_and_end = parts == 1 ? 4 : 6;
    return blocks_for(tiles, std::max(clusters, 1)) *
           (blocks_for(stages, parts) * stage_panels + start_and_end);
  };
  int best = 1;
  for (int parts = 2; parts <= std::min(kMostParts, stages); ++parts) {
    best = time_of(parts) < time_of(best) ? parts : best;
  }
  return best;
}

int block_rows_for(const WideningGemm& op) {
  if (op.starts != nullptr) {
    return op.rows <= 48 * op.experts ? 64 : 96;  // so that most experts need one block
  }
  return blocks_for(op.rows, 96) == blocks_for(op.rows, 128) ? 96 : 128;
}

template <int N, typename Codec>
void run(const WideningGemm& op, Output out, cudaStream_t stream) {
  const PackedWeight& weight = op.weight;
  const int code_bytes = weight.columns * Codec::kWords / 2;
  constexpr int64_t kBytes = sizeof(Bf16);
  const int weight_rows = op.outputs * std::max(op.experts, 1);
  Plan plan = {.codes = make_byte_map(weight.codes.data,
                                      {{code_bytes, 1, kPanelBytes},
                                       {weight_rows, weight.codes.stride, kBlockOutputs}}),
               .x = make_byte_map(op.x.data, {{weight.columns * kBytes, 1, kPanelBytes},
                                              {op.rows, op.x.stride * kBytes, N}}),
               .weight_rows = weight_rows,
               .parts = 1,
               .stages = static_cast<int>(blocks_for(code_bytes, kPanelBytes)),
               .scale_bits = scale_bits_of(weight)};
  const int64_t across = blocks_for(op.outputs, kBlockOutputs);
  dim3 blocks(across, op.rows / N + op.experts);
  if (op.starts == nullptr) {
    const int64_t down = blocks_for(op.rows, N);
    plan.parts = parts_for(down * across, plan.stages, kCoveredPanels<Codec>);
    blocks = dim3(down * plan.parts, across);
  }
  launch(widening_gemm_kernel<N, Codec>,
         {blocks, kThreads, shared_bytes<Storage<N>>(), static_cast<unsigned>(plan.parts)}, stream,
         op, plan, out);
}

}  // namespace

void widening_gemm(const WideningGemm& op, Output out, cudaStream_t stream) {
  with_codec(op.weight, [&]<typename Codec>(Codec /*codec*/) {
    if constexpr (kIsPacked<Codec>) {
      const int n = block_rows_for(op);
      (n == 64 ? run<64, Codec> : n == 96 ? run<96, Codec> : run<128, Codec>)(op, out, stream);
    }
  });
}

}  // namespace inphase::kernels
