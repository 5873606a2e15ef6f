#pragma once

#include "kernels/skinny_stream.cuh"

// A packed weight in the skinny GEMM. Its codes arrive as a panel, like any weight. A warp of its
// own copies each stage's scales beside them, since their rows are too short for TMA. The
// multiplying threads then widen the codes into their MMAs' A fragments.
namespace inphase::kernels {

inline constexpr int kScaleRowBytes = 16;  // the most that a row has in a stage
inline constexpr int kPackedWarpgroups = 2;

constexpr int handover_bytes(int x_rows) {
  return kTile * x_rows * static_cast<int>(sizeof(float));
}

#ifdef INPHASE_HOPPER_CODE

/// Where a stage's scales are: in a row of the weight's, and in a slot.
template <int N, typename Codec>
struct StageScales {
  static constexpr int kRuns = kCoveredRuns<Codec>;
  static_assert(kRuns * sizeof(typename Codec::Scale) == kScaleRowBytes);

  __device__ static int byte_of(const SkinnyPlan& plan, int run) {
    return (run >> plan.scale_bits) * static_cast<int>(sizeof(typename Codec::Scale));
  }

  __device__ static int start_in_slot(const SkinnyPlan& plan) {
    return (plan.tile_rows + kXPanels<Codec> * N) * kPanelBytes;
  }

  __device__ StageScales(const SkinnyPlan& its_plan, uint32_t slot, int stage)
      : plan(its_plan),
        own_row(slot + start_in_slot(plan) + Tile::row_of_half(0) * kScaleRowBytes +
                byte_of(plan, stage * kRuns) % 4) {}

  /// Of a run of the stage, in either of a multiplying thread's rows.
  __device__ Codec::Scale of(int run, int half) const {
    return in_shared<typename Codec::Scale>(own_row + half * 8 * kScaleRowBytes +
                                            byte_of(plan, run));
  }

  const SkinnyPlan& plan;
  uint32_t own_row;
};

/// By one warp, in aligned words of 4 bytes, of which a row has `kWords` in a stage. What lies past
/// a row's end is zeros. This warp must keep pace with eight that multiply, so it does little else.
template <int N, typename Codec, int kWords>
__device__ void fetch_scale_words(const SkinnyGemm& op, const SkinnyPlan& plan,
                                  const SkinnyShare& share, int expert) {
  using Scales = StageScales<N, Codec>;
  constexpr int kCopyRows = kWarp / kWords;
  constexpr int kCopies = kTile / kCopyRows;
  const int own_row = lane_id() / kWords;
  const int own_byte = lane_id() % kWords * 4;
  const uint32_t first_place =
      share.ring + Scales::start_in_slot(plan) + own_row * kScaleRowBytes + own_byte;
  const auto row_bytes = static_cast<unsigned>(op.packed.scales.stride);
  const uint8_t* rows[kCopies] = {};
  share.produce(plan, [&](Cursor cursor, int tile, int stage) {
    if (stage == share.first_stage) {
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy) {
        unsigned row = min(tile * plan.tile_rows + copy * kCopyRows + own_row, op.weight_rows - 1);
        row = op.swiglu ? row / 16 * 8 + row % 8 + row / 8 % 2 * (op.weight_rows >> 1) : row;
        const unsigned block = (expert * op.weight_rows + row) >> plan.scale_row_bits;
        rows[copy] = op.packed.scales.data + uint64_t{block} * row_bytes;
      }
    }
    const unsigned byte = (Scales::byte_of(plan, stage * Scales::kRuns) & ~3) + own_byte;
    const bool exists = stage < plan.main_stages && byte < row_bytes;
    const uint32_t place = first_place + cursor.slot * plan.slot_bytes;
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(place + copy * kCopyRows *
                                                                                    kScaleRowBytes),
                   "l"(rows[copy] + (exists ? byte : 0)), "r"(exists ? 4 : 0)
                   : "memory");
    }
    share.barriers.has_weight[cursor.slot].arrive_after_fetches();
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

template <int N, typename Codec>
__device__ void fetch_scales(const SkinnyGemm& op, const SkinnyPlan& plan, const SkinnyShare& share,
                             int expert) {
  if (plan.scale_bits == 0) {
    fetch_scale_words<N, Codec, 4>(op, plan, share, expert);
  } else if (plan.scale_bits == 1) {
    fetch_scale_words<N, Codec, 2>(op, plan, share, expert);
  } else {
    fetch_scale_words<N, Codec, 1>(op, plan, share, expert);
  }
}

/// Multiplies half of each stage with `mma.sync`, which is faster than wgmma for up to 16 rows of
/// x. Its x is in registers, and can follow the order of the codes. So a lane reads only the codes
/// that it widens: one word of every 16 bytes.
template <int N, typename Codec>
class WarpMultiplier {
 public:
  __device__ WarpMultiplier(const SkinnyPlan& plan, int warpgroup)
      : first_run_(warpgroup * kRuns),
        codes_at_((warp_id() % 4 * 16 + lane_id() % 16) * kPanelBytes +
                  ((warpgroup * 4 + lane_id() / 16) ^ lane_id() % 8) * 16),
        x_at_((plan.tile_rows + first_run_ / kPanelRuns * N + x_row()) * kPanelBytes +
              (lane_id() % 4 * 16 / Codec::kWords ^ x_row() * 16)) {}

  __device__ void add_stage(uint32_t slot, const StageScales<N, Codec>& scales) {
    uint32_t words[4][2];  // [piece of 16 bytes, half]
    load_8x8s<false>(words[0], &in_shared<Bf16>(slot + codes_at_));
    load_8x8s<false>(words[2], &in_shared<Bf16>(slot + (codes_at_ ^ 32)));
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto decode = [&](int half) {
        const int piece = run * Codec::kWords;
        const uint32_t own[2] = {words[piece][half], words[piece + Codec::kWords - 1][half]};
        return Codec::decode(own, scales.of(first_run_ + run, half));
      };
      const Packed<8> upper = decode(0);
      const Packed<8> lower = decode(1);
#pragma unroll
      for (int tile = 0; tile < N / 8; ++tile) {
        const Packed<8> x = load_x(slot + (x_at_ ^ run % kPanelRuns * 64) +
                                   (run / kPanelRuns * N + tile * 8) * kPanelBytes);
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          const uint32_t left[4] = {upper.pairs[i], lower.pairs[i], upper.pairs[i + 1],
                                    lower.pairs[i + 1]};
          mma_16x8x16(sums_[N == 8 ? i / 2 : tile], left, x.pairs[i], x.pairs[i + 1]);
        }
      }
    }
  }

  /// In wgmma's layout. Until now, a lane had rows r and r + 4 of each eight of x.
  __device__ Floats<N / 2> sums() const {
    const auto own = [&](int i) {
      return N == 8 ? sums_[0][i] + sums_[1][i] : sums_[i / 4][i % 4];
    };
    Floats<N / 2> all;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const int holder = lane_id() % 2 + i % 2 * 2;
      const float early = __shfl_sync(kAllLanes, own(i & ~1), holder, 4);
      const float late = __shfl_sync(kAllLanes, own(i | 1), holder, 4);
      all[i] = lane_id() % 4 < 2 ? early : late;
    }
    return all;
  }

 private:
  static_assert(N <= 16);
  static constexpr int kRuns = kCoveredRuns<Codec> / kPackedWarpgroups;

  /// Taking the rows of x in bit-reversed order avoids bank conflicts.
  __device__ static int x_row() {
    return static_cast<int>(__brev(lane_id() / 4) >> 29);
  }

  __device__ static Packed<8> load_x(uint32_t address) {
    if constexpr (Codec::kWords == 1) {
      return Codec::to_own_order(load_packed(&in_shared<Bf16>(address)));
    } else {
      const uint2 first = in_shared<uint2>(address);
      const uint2 second = in_shared<uint2>(address ^ 32);
      return {first.x, first.y, second.x, second.y};
    }
  }

  int first_run_;
  uint32_t codes_at_;  // in a slot, as is the next
  uint32_t x_at_;
  float sums_[2][4] = {};  // of each 8 rows of x, or if there are only 8, of every other MMA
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
