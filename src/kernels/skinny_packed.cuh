#pragma once

#include "kernels/skinny_stream.cuh"

// A packed weight in the skinny GEMM. Its codes arrive as a panel, like any weight. A warp of its
// own copies each stage's scales beside them, since their rows are too short for TMA. The
// multiplying threads then widen the codes into wgmma's A fragments.
namespace inphase::kernels {

inline constexpr int kRunColumns = 32;     // the least that share a scale
inline constexpr int kScaleRowBytes = 16;  // the most that a row has in a stage
inline constexpr int kPackedWarpgroups = 2;

constexpr int handover_bytes(int x_rows) {
  return kTile * x_rows * static_cast<int>(sizeof(float));
}

#ifdef INPHASE_HOPPER_CODE

/// Where a stage's scales are: in a row of the weight's, and in a slot.
template <int N, typename Codec>
struct StageScales {
  static constexpr int kRuns = kXPanels<Codec> * kTile / kRunColumns;
  static_assert(kRuns * sizeof(typename Codec::Scale) == kScaleRowBytes);

  __device__ static int byte_of(const SkinnyPlan& plan, int run) {
    return (run >> plan.scale_bits) * static_cast<int>(sizeof(typename Codec::Scale));
  }

  __device__ static int start_in_slot(const SkinnyPlan& plan) {
    return (plan.tile_rows + kXPanels<Codec> * N) * kPanelBytes;
  }
};

/// By one warp, in aligned words of 4 bytes. What lies past a row's end is zeros.
template <int N, typename Codec>
__device__ void fetch_scales(const SkinnyGemm& op, const SkinnyPlan& plan, const SkinnyShare& share,
                             int expert) {
  using Scales = StageScales<N, Codec>;
  constexpr int kMostCopies = kTile * kScaleRowBytes / 4 / kWarp;
  const int word_bits = max(2 - plan.scale_bits, 0);  // the logarithm of a row's words
  const int own_byte = (lane_id() & ((1 << word_bits) - 1)) * 4;
  const auto row_in_tile = [&](int copy) { return (copy * kWarp + lane_id()) >> word_bits; };
  const uint8_t* rows[kMostCopies] = {};
  share.produce(plan, [&](Cursor cursor, int tile, int stage) {
    const int byte = (Scales::byte_of(plan, stage * Scales::kRuns) & ~3) + own_byte;
    const bool exists = stage < plan.main_stages && byte < op.packed.scales.stride;
    const uint32_t place =
        share.ring + cursor.slot * plan.slot_bytes + Scales::start_in_slot(plan) + own_byte;
#pragma unroll
    for (int copy = 0; copy < kMostCopies && copy < (kTile / kWarp) << word_bits; ++copy) {
      if (stage == share.first_stage) {
        int row = min(tile * plan.tile_rows + row_in_tile(copy), op.weight_rows - 1);
        row = op.swiglu ? row / 16 * 8 + row % 8 + row / 8 % 2 * (op.weight_rows / 2) : row;
        rows[copy] = op.packed.scales.row((expert * op.weight_rows + row) / op.packed.block_rows);
      }
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(place + row_in_tile(copy) *
                                                                                    kScaleRowBytes),
                   "l"(rows[copy] + (exists ? byte : 0)), "r"(exists ? 4 : 0)
                   : "memory");
    }
    share.barriers.has_weight[cursor.slot].arrive_after_fetches();
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

template <typename T>
__device__ T& in_shared(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

/// A thread's part of a stage. In each turn, its warpgroup takes the 64 columns of one of x's
/// panels.
template <int N, typename Codec>
class Widener {
 public:
  __device__ Widener(const SkinnyPlan& plan, uint32_t slot, int stage, int warpgroup)
      : plan_(plan),
        first_run_(warpgroup * kPanelRuns),
        codes_at_(slot + Tile::row_of_half(0) * kPanelBytes +
                  (lane_id() / 4 ^ warpgroup * kPieces) * 16),
        scales_at_(slot + Scales::start_in_slot(plan) + Tile::row_of_half(0) * kScaleRowBytes +
                   Scales::byte_of(plan, stage * Scales::kRuns) % 4) {}

  /// The four lanes of a row all read its codes, since x fixes which columns each multiplies.
  __device__ void widen(int turn, uint32_t (&fragments)[kTile / 16][4]) const {
    constexpr int kPieceEights = 4 / Codec::kWords;
    const int panel = turn * kPackedWarpgroups;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint32_t swizzled = codes_at_ ^ (panel * kPieces + piece) * 16;
      const int run = first_run_ + panel * kPanelRuns + piece * kPanelRuns / kPieces;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 codes = in_shared<uint4>(swizzled + half * 8 * kPanelBytes);
        const uint32_t words[4] = {codes.x, codes.y, codes.z, codes.w};
        const auto scale = in_shared<typename Codec::Scale>(scales_at_ + half * 8 * kScaleRowBytes +
                                                            Scales::byte_of(plan_, run));
#pragma unroll
        for (int i = 0; i < kPieceEights; ++i) {
          const int eight = piece * kPieceEights + i;
          uint32_t& pair = fragments[eight / 2][eight % 2 * 2 + half];
          pair = Codec::decode_pair(words + i * Codec::kWords, lane_id() % 4, scale);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      asm volatile("" : "+r"(fragments[i / 4][i % 4]));  // none may be written after the fence
    }
  }

 private:
  using Scales = StageScales<N, Codec>;
  static constexpr int kPieces = kTile / 8 * Codec::kWords / 4;  // of 16 bytes, in a panel of x
  static constexpr int kPanelRuns = kTile / kRunColumns;

  const SkinnyPlan& plan_;
  int first_run_;
  uint32_t codes_at_;
  uint32_t scales_at_;
};

/// Takes a tile's sums from the second warpgroup to the first, through shared memory.
template <int N>
struct Handover {
  static constexpr int kFilled = 2;  // named barriers
  static constexpr int kEmptied = 3;

  uint32_t address;

  __device__ void give(const Floats<N / 2>& sums, bool is_first) const {
    if (!is_first) {
      wait<kEmptied>();
    }
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      place(i) = sums[i];
    }
    arrive<kFilled>();
  }

  __device__ void add_to(Floats<N / 2>& sums, bool is_last) const {
    wait<kFilled>();
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      sums[i] += place(i);
    }
    if (!is_last) {
      arrive<kEmptied>();
    }
  }

  __device__ float& place(int i) const {
    return in_shared<float>(address + (i * kWarpgroup + threadIdx.x % kWarpgroup) * sizeof(float));
  }

  template <int kBarrier>
  __device__ static void wait() {
    asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "n"(2 * kWarpgroup) : "memory");
  }

  template <int kBarrier>
  __device__ static void arrive() {
    asm volatile("bar.arrive %0, %1;" ::"n"(kBarrier), "n"(2 * kWarpgroup) : "memory");
  }
};

#endif

}  // namespace inphase::kernels
