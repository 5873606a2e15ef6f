// A decode step is a chain of these GEMMs, and is as fast as memory only if the weights never stop
// flowing. So a GEMM has about one block on each SM, and takes little enough of it that the next
// kernels' blocks start beside it. Those fill their shared memory with weights while they wait for
// x.
//
// A block has one warpgroup that multiplies, and two warps that fetch the weight and x for it.
// For a packed weight, a second warpgroup multiplies too, and a third warp fetches the scales.

#include <bit>

#include "kernels/skinny_consumer.cuh"

namespace inphase::kernels {
namespace {

template <typename Codec>
constexpr int kConsumerThreads = (kIsPacked<Codec> ? kPackedWarpgroups : 1) * kWarpgroup;
template <typename Codec>
constexpr int kThreads = kConsumerThreads<Codec> + (kIsPacked<Codec> ? 3 : 2) * kWarp;
constexpr int kAlignment = 8 * kPanelBytes;  // of a swizzled panel

/// How many blocks an SM's registers must hold.
template <int N, typename Codec>
constexpr int kResidentBlocks = kIsPacked<Codec> ? (N <= 32 ? 2 : 1) : (N <= 16 ? 4 : 2);

template <int N, Arithmetic kArithmetic, typename Codec>
__global__ void __launch_bounds__(kThreads<Codec>, kResidentBlocks<N, Codec>)
    skinny_gemm_kernel(const __grid_constant__ SkinnyGemm op,
                       const __grid_constant__ SkinnyPlan plan,
                       const __grid_constant__ SkinnyMaps maps) {
#ifdef INPHASE_HOPPER_CODE
  __shared__ SlotBarriers barriers;
  __shared__ Barrier has_mail;
  __shared__ alignas(16) float squares[kConsumerWarps][N];
  const SkinnyShare share(plan, shared_address(&shared_storage<Panel>()), barriers);
  if (threadIdx.x == kConsumerThreads<Codec>) {
    prefetch_map(maps.weight[0]);
  }
  if (threadIdx.x < kMaxSlots) {
    barriers.has_weight[threadIdx.x].init(kIsPacked<Codec> ? 1 + kWarp : 1);
    barriers.has_x[threadIdx.x].init(1);
    barriers.is_free[threadIdx.x].init(kConsumerThreads<Codec>);
    if (threadIdx.x == 0) {
      constexpr int kPackets = kConsumerWarps * N / 8;
      const int owned = (kPackets - share.rank + (1 << plan.split_bits) - 1) >> plan.split_bits;
      has_mail.init(1);
      has_mail.arrive_expecting((owned << plan.split_bits) * kPacketBytes);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  // The experts' first GEMM waits for the choices before it lets the second one start. So that one
  // can read them, and fetch its weights, at once.
  const bool has_experts = op.experts.choices != nullptr;
  if (has_experts && op.swiglu) {
    wait_without_starting_next();
  }
  start_next_kernel();
  int expert = 0;
  int copy = -1;
  if (has_experts) {
    // There are blocks for every copy, but those of an expert's first copy serve all its copies.
    expert = static_cast<int>(__ldcg(op.experts.choices + blockIdx.y));
    copy = find_copy(op, expert);
    if (__any_sync(kAllLanes, copy >= 0 && copy < static_cast<int>(blockIdx.y))) {
      return;
    }
  }
  __syncthreads();
  // Only the barriers must be visible to the cluster, and their fence has seen to that. An arrival
  // with release order would take microseconds while memory is busy.
  if (plan.split_bits > 0) {
    asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  }

  const int warp = warp_uniform(warp_id());
  constexpr int kFirstProducer = kConsumerThreads<Codec> / kWarp;
  if (warp < kConsumerWarps) {
    if (plan.split_bits > 0) {
      asm volatile("barrier.cluster.wait;" ::: "memory");
    }
    Consumer<N, kArithmetic, Codec>(op, plan, share, has_mail, squares, copy).run();
  } else if (warp < kFirstProducer) {
    if constexpr (kIsPacked<Codec>) {
      Consumer<N, kArithmetic, Codec>(op, plan, share, has_mail, squares, copy).help();
    }
  } else if (warp == kFirstProducer) {
    if (is_elected()) {
      fetch_weights<Codec>(op, plan, maps, share, expert);
    }
  } else if (kIsPacked<Codec> && warp == kFirstProducer + 2) {
    if constexpr (kIsPacked<Codec>) {
      fetch_scales<N, Codec>(op, plan, share, expert);
    }
  } else if (is_elected()) {
    fetch_x<N, kArithmetic == Arithmetic::kFp8, Codec>(
        op, plan, maps, share, has_experts && !op.swiglu ? blockIdx.y * op.rows : 0);
  }
#endif
}

int copies_of(const SkinnyGemm& op) {
  return op.experts.choices != nullptr ? op.rows * op.experts.per_token : 1;
}

/// Gives each SM about as many rows of the weight. Where those would be too few for a tile, several
/// SMs share more of them.
SkinnyPlan divide(const SkinnyGemm& op) {
  const auto stages_of = [](const SkinnyFactors& factors, int x_panels) {
    return static_cast<int>(blocks_for(factors.row_bytes, x_panels * kPanelBytes));
  };
  SkinnyPlan plan = {};
  with_codec(op.packed, [&]<typename Codec>(Codec /*codec*/) {
    plan.main_stages = stages_of(op.main, kXPanels<Codec>);
    plan.stages = plan.main_stages + stages_of(op.adapter, kWeightPanels<Codec>);
  });
  const auto block_rows = [&](int split_bits) {
    const int64_t all_rows = int64_t{op.weight_rows} * copies_of(op) << split_bits;
    return blocks_for(all_rows, multiprocessor_count());
  };
  while (!op.in_order && plan.split_bits < kMostSplitBits &&
         block_rows(plan.split_bits + 1) <= kTile && 2 << plan.split_bits <= plan.stages) {
    ++plan.split_bits;
  }
  int64_t rows = std::min<int64_t>(block_rows(plan.split_bits), op.weight_rows);
  if (op.in_order) {
    // Every block then reads all of x, so many rows of it call for fewer blocks.
    rows = std::max<int64_t>(rows, op.rows / 2);
  }
  if (op.experts.choices != nullptr) {
    // Many of these blocks end at once, so they must be short for the SMs to get even shares.
    const int block_stages = op.packed.encoding == Encoding::kPlain ? 16 : 32;
    rows = std::min<int64_t>(rows, kTile * std::max(block_stages / plan.stages, 1));
  }
  const int multiple = op.swiglu ? 16 : 8;
  plan.block_tiles = static_cast<int>(blocks_for(rows, kTile));
  plan.tile_rows =
      static_cast<int>(blocks_for(rows, int64_t{plan.block_tiles} * multiple) * multiple);
  plan.tiles = static_cast<int>(blocks_for(op.weight_rows, plan.tile_rows));
  return plan;
}

struct Allowance {
  int shared_kib;
  int early_window;
};

/// What a block may take, as measured on an H100. Blocks go to whichever SM has room, so two of one
/// GEMM share an SM if they fit, and leave another without. A block of more than half of the
/// 227 KiB prevents that, and the short, split GEMM that follows fits in the rest. With 32 rows or
/// more, a short GEMM gains more from letting the next large one start early.
Allowance allowance(const SkinnyGemm& op, const SkinnyPlan& plan, int block_stages) {
  if (op.experts.choices != nullptr) {
    return {112, op.swiglu ? kMaxSlots : 2};
  }
  if (block_stages > 8) {
    return {150, 2};
  }
  if (plan.split_bits > 0) {
    return {80, 1};
  }
  return {op.rows <= 8 ? 150 : op.rows <= 16 ? 132 : 112, 2};
}

template <typename Codec>
CUtensorMap map_weight(const SkinnyGemm& op, const SkinnyFactors& factors, int tile_rows) {
  const int row_bytes = factors.row_bytes * Codec::kWords / PlainCodec::kWords;
  const int64_t stride = factors.weight.stride;
  const int halves = op.swiglu ? 2 : 1;
  const int64_t all_rows = int64_t{op.weight_rows} * std::max(op.experts.count, 1);
  const int64_t groups = (all_rows - (op.swiglu ? op.weight_rows / 2 : 0)) / 8;
  return make_byte_map(factors.weight.data, {{row_bytes, 1, kPanelBytes},
                                             {8, stride, 8},
                                             {halves, op.weight_rows / 2 * stride, halves},
                                             {groups, 8 * stride, tile_rows / 8 / halves}});
}

CUtensorMap map_x(const SkinnyGemm& op, const SkinnyFactors& factors, int box_rows) {
  const int64_t rows = int64_t{op.rows} * (op.swiglu ? 1 : copies_of(op));
  return make_byte_map(factors.x.data,
                       {{factors.row_bytes, 1, kPanelBytes}, {rows, factors.x.stride, box_rows}});
}

template <int N, typename Codec>
void run(const SkinnyGemm& op, cudaStream_t stream) {
  const bool is_fp8 = op.scales.weight.data != nullptr;
  SkinnyPlan plan = divide(op);
  static_assert(kTile * kScaleRowBytes == kAlignment);
  plan.slot_bytes = (kWeightPanels<Codec> * plan.tile_rows + kXPanels<Codec> * N) * kPanelBytes +
                    (is_fp8 || kIsPacked<Codec> ? kAlignment : 0);
  plan.scale_bits = scale_bits_of(op.packed);
  plan.scale_row_bits = std::countr_zero(static_cast<unsigned>(op.packed.block_rows));
  // An MMA reads 64 rows from a panel's start, however few of them are the tile's.
  const int overrun = std::max(kTile - plan.tile_rows - kStagePanels * N, 0) * kPanelBytes;
  const int other_bytes = kAlignment + std::max(inbox_bytes(N, plan.split_bits) +
                                                    (kIsPacked<Codec> ? handover_bytes(N) : 0),
                                                overrun);
  const int block_stages =
      plan.block_tiles * static_cast<int>(blocks_for(plan.stages, 1 << plan.split_bits));
  const Allowance allowed = allowance(op, plan, block_stages);
  // The consumer frees a slot one stage late, so needs two.
  const int budget = allowed.shared_kib * 1024 - kConsumerWarps * N * 4 - other_bytes;
  plan.slots = std::min({std::max(budget / plan.slot_bytes, 2), block_stages, kMaxSlots});
  plan.early_window = allowed.early_window;

  SkinnyMaps maps = {{map_weight<Codec>(op, op.main, plan.tile_rows)}, {map_x(op, op.main, N)}};
  if (op.adapter.row_bytes > 0) {
    maps.weight[1] = map_weight<PlainCodec>(op, op.adapter, plan.tile_rows);
    maps.x[1] = map_x(op, op.adapter, N);
  }
  const dim3 blocks(blocks_for(plan.tiles, plan.block_tiles) << plan.split_bits, copies_of(op));
  const size_t shared_bytes = plan.slots * plan.slot_bytes + other_bytes;
  const auto kernel = is_fp8        ? skinny_gemm_kernel<N, Arithmetic::kFp8, PlainCodec>
                      : op.in_order ? skinny_gemm_kernel<N, Arithmetic::kBf16InOrder, PlainCodec>
                                    : skinny_gemm_kernel<N, Arithmetic::kBf16, Codec>;
  launch(kernel, {blocks, kThreads<Codec>, shared_bytes, 1U << plan.split_bits}, stream, op, plan,
         maps);
}

}  // namespace

bool skinny_takes(const PackedWeight& weight) {
  const int block = weight.block_columns;
  const bool has_even_runs =
      std::has_single_bit(static_cast<unsigned>(block)) && block >= kRunColumns;
  return weight.columns % kRunColumns == 0 && weight.scales.stride % 4 == 0 &&
         std::has_single_bit(static_cast<unsigned>(weight.block_rows)) &&
         (has_even_runs || block >= weight.columns);
}

int skinny_norm_parts(const SkinnyGemm& op) {
  return divide(op).tiles * kConsumerWarps;
}

void skinny_gemm(const SkinnyGemm& op, cudaStream_t stream) {
  if (op.rows > 0) {
    const int n = skinny_padded_rows(op.rows);
    with_codec(op.packed, [&]<typename Codec>(Codec /*codec*/) {
      (n == 8    ? run<8, Codec>
       : n == 16 ? run<16, Codec>
       : n == 32 ? run<32, Codec>
                 : run<64, Codec>)(op, stream);
    });
  }
}

}  // namespace inphase::kernels
