#pragma once

#include <utility>

#include "kernels/skinny_packed.cuh"

// The skinny GEMM's MMAs and epilogue. With one warp to a scheduler, nothing hides an instruction's
// latency. So the code between the arrival of x and the last store is kept short, with few
// branches.
namespace inphase::kernels {

inline constexpr int kConsumerWarps = kWarpgroup / kWarp;
inline constexpr int kMostSplitBits = 3;  // a portable cluster has up to 8 blocks

// A packet is four sums of each lane of a warp: 16 rows of the weight times 8 of x. The blocks of a
// cluster own a tile's packets in turn, and each sends the others their parts.
inline constexpr int kPacketBytes = kWarp * sizeof(float4);

__host__ __device__ constexpr int inbox_bytes(int x_rows, int split_bits) {
  const int packets = kConsumerWarps * x_rows / 8;
  return split_bits == 0 ? 0 : kPacketBytes * (packets > 8 ? packets : 8);
}

enum class Arithmetic { kBf16, kBf16InOrder, kFp8 };

#ifdef INPHASE_HOPPER_CODE

/// The copy of this lane's token that goes to an expert, or -1.
__device__ inline int find_copy(const SkinnyGemm& op, int expert) {
  int found = -1;
  const int first = lane_id() * op.experts.per_token;
  const int end = lane_id() < op.rows ? first + op.experts.per_token : 0;
#pragma unroll 8
  for (int copy = first; copy < end; ++copy) {
    found = __ldcg(op.experts.choices + copy) == expert ? copy : found;
  }
  return found;
}

/// The warpgroup that multiplies.
template <int N, Arithmetic kArithmetic, typename Codec>
class Consumer {
 public:
  /// `copy` is `find_copy`'s, if there are experts.
  __device__ Consumer(const SkinnyGemm& op, const SkinnyPlan& plan, const SkinnyShare& share,
                      Barrier& has_mail, float (&squares)[kConsumerWarps][N], int copy)
      : op_(op),
        plan_(plan),
        share_(share),
        has_mail_(has_mail),
        squares_(squares),
        inbox_(share.ring + plan.slots * plan.slot_bytes) {
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      const int row = Tile::column(i / 2 * 4 + i % 2);
      const int own_copy = __shfl_sync(kAllLanes, copy, row);
      const int result = op.experts.choices == nullptr ? row
                         : op.swiglu                   ? blockIdx.y * op.rows + row
                                                       : own_copy;
      rows_[i] = row < op.rows && owner(i / 2) == share.rank ? result : -1;
    }
  }

  __device__ void run() {
#pragma unroll 1
    for (int tile = share_.first_tile; tile < share_.end_tile; ++tile) {
      locate(tile);
      if (tile == share_.first_tile) {
        wait_without_starting_next();
        if (op_.norm_of_x.squares != nullptr) {
          add_up_squares();
        }
      }
      Bf16 residual[N / 2] = {};
      if (op_.residual.data != nullptr) {
        for_each_result(op_.residual, [&](int i, const Bf16& place) { residual[i] = place; });
      }
      Sums sums = {};
      if constexpr (kFp8) {
        multiply_fp8(sums);
      } else if constexpr (kIsPacked<Codec>) {
        multiply_packed(sums, 0);
        multiply_adapter(sums, 0);
        handover().add_to(sums, /*is_last=*/tile + 1 == share_.end_tile);
      } else {
        multiply(sums);
      }
      if (plan_.split_bits > 0) {
        add_up_cluster(sums);
      }
      if (op_.norm_of_x.squares != nullptr) {
        finish_norm(sums);
      }
      store(sums, residual, tile);
    }
  }

  /// In place of `run`, for a packed weight's second warpgroup.
  __device__ void help() {
#pragma unroll 1
    for (int tile = share_.first_tile; tile < share_.end_tile; ++tile) {
      Sums sums = {};
      multiply_packed(sums, 1);
      multiply_adapter(sums, 1);
      handover().give(sums, /*is_first=*/tile == share_.first_tile);
    }
  }

 private:
  using Sums = Floats<N / 2>;
  static constexpr bool kFp8 = kArithmetic == Arithmetic::kFp8;
  static constexpr int kLaneFactors = (N + kWarp - 1) / kWarp;

  __device__ Handover<N> handover() const {
    return {inbox_ + inbox_bytes(N, plan_.split_bits)};
  }

  __device__ int packet(int group) const {
    return group * kConsumerWarps + warp_id();
  }
  __device__ int owner(int group) const {
    return packet(group) & ((1 << plan_.split_bits) - 1);
  }

  __device__ void locate(int tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int in_tile = Tile::row_of_half(half);
      const int row = tile * plan_.tile_rows + in_tile;
      const bool exists = in_tile < plan_.tile_rows && row < op_.weight_rows;
      const int column = op_.swiglu ? row / 16 * 8 + row % 8 : row;
      columns_[half] = exists ? column : -1;
      gains_[half] =
          exists && op_.norm_of_out.weight != nullptr ? op_.norm_of_out.weight[column] : 0;
      if constexpr (kFp8) {
        const int weight_row = column + (op_.swiglu ? half * op_.weight_rows / 2 : 0);
        weight_scales_[half] = reinterpret_cast<const float2*>(
            op_.scales.weight.row(exists ? weight_row / kPanelBytes : 0));
        next_scales_[half] = weight_scales_[half][share_.first_stage];
      }
    }
  }

  __device__ bool stores(int i) const {
    return (rows_[i / 4 * 2 + i % 2] | columns_[Tile::half(i)]) >= 0;
  }

  /// Calls visit(i, place) for the sums that this thread stores. A visit that only loads or stores
  /// compiles to no branch.
  template <typename T, typename Visit>
  __device__ void for_each_result(Rows<T> matrix, Visit visit) const {
    const int stride = static_cast<int>(matrix.stride);
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      T* place = matrix.data + (rows_[i / 4 * 2 + i % 2] * stride + columns_[Tile::half(i)]);
      if (stores(i)) {
        visit(i, *place);
      }
    }
  }

  /// The descriptors of the weight's two panels in the present slot, and of x's.
  __device__ std::pair<uint2, uint2> panels() const {
    const uint32_t weight_panel = plan_.tile_rows * (kPanelBytes / kDescriptorUnit);
    const uint32_t weight = warp_uniform(describe_panel(slot_address()));
    const uint32_t x = weight + kWeightPanels<Codec> * weight_panel;
    return {{weight, weight + weight_panel}, {x, x + N * kPanelBytes / kDescriptorUnit}};
  }

  __device__ uint32_t slot_address() const {
    return share_.ring + cursor_.slot * plan_.slot_bytes;
  }

  __device__ void await_stage() const {
    share_.barriers.has_weight[cursor_.slot].wait(cursor_.lap);
    share_.barriers.has_x[cursor_.slot].wait(cursor_.lap);
  }

  __device__ void multiply(Sums& sums) {
    // An MMA waits for the last one on the same sums, and these are too short to hide that.
    Sums others = {};
    int earlier_slot = -1;
#pragma unroll 1
    for (int stage = share_.first_stage; stage < share_.end_stage; ++stage) {
      const auto [weights, xs] = panels();
      await_stage();
      begin_products();
      if constexpr (kArithmetic == Arithmetic::kBf16InOrder) {
        start_panel<N>(sums, weights.x, xs.x);
        start_panel<N>(sums, weights.y, xs.y);
      } else {
        start_panels<N, false>(sums, others, weights, xs, true);
      }
      commit_products();
      await_products<1>();
      if (earlier_slot >= 0) {
        share_.barriers.is_free[earlier_slot].arrive();
      }
      earlier_slot = cursor_.slot;
      cursor_.advance(plan_.slots);
    }
    await_products<0>();
    pin(sums);
    pin(others);
    share_.barriers.is_free[earlier_slot].arrive();
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      sums[i] += others[i];
    }
  }

  /// Each of two warpgroups takes half of a stage's columns, so that one widens while the other's
  /// MMAs run. The second then hands its sums to the first.
  __device__ void multiply_packed(Sums& sums, int warpgroup) {
    if constexpr (N <= 16) {
      WarpMultiplier<N, Codec> multiplier(plan_, warpgroup);
      for_packed_stages([&](const auto& scales) {
        multiplier.add_stage(slot_address(), scales);
        finish_reading();
      });
      sums = multiplier.sums();
    } else {
      for_packed_stages([&](const auto& scales) {
        const CodePanel<Codec> codes(slot_address(), warpgroup);
        const uint32_t x = panels().second.x;
#pragma unroll
        for (int first = 0; first < kXPanels<Codec>; first += kPackedWarpgroups) {
          const int panel = first + warpgroup;
          uint32_t fragments[kTile / 16][4];
          codes.widen(
              first, [&](int run, int half) { return scales.of(panel * kPanelRuns + run, half); },
              fragments);
          add_widened<N>(sums, fragments, x + panel * (N * kPanelBytes / kDescriptorUnit));
        }
      });
      pin(sums);
    }
  }

  /// Calls visit(scales) for each stage of codes, while it is in the present slot.
  template <typename Visit>
  __device__ void for_packed_stages(Visit visit) {
#pragma unroll 1
    for (int stage = share_.first_stage; stage < min(share_.end_stage, plan_.main_stages);
         ++stage) {
      const StageScales<N, Codec> scales(plan_, slot_address(), stage);
      await_stage();
      visit(scales);
      share_.barriers.is_free[cursor_.slot].arrive();
      cursor_.advance(plan_.slots);
    }
  }

  /// The stages that follow a packed weight's. Only the first warpgroup multiplies.
  __device__ void multiply_adapter(Sums& sums, int warpgroup) {
#pragma unroll 1
    for (int stage = max(share_.first_stage, plan_.main_stages); stage < share_.end_stage;
         ++stage) {
      const auto [weights, xs] = panels();
      await_stage();
      if (warpgroup == 0) {
        pin(sums);
        begin_products();
        start_panel<N>(sums, weights.x, xs.x);
        commit_products();
        await_products<0>();
        pin(sums);
      }
      share_.barriers.is_free[cursor_.slot].arrive();
      cursor_.advance(plan_.slots);
    }
  }

  /// A panel is one block of scales.
  __device__ void multiply_fp8(Sums& sums) {
#pragma unroll 1
    for (int stage = share_.first_stage; stage < share_.end_stage; ++stage) {
      const float2 scales[2] = {next_scales_[0], next_scales_[1]};
      if (stage + 1 < share_.end_stage) {
        next_scales_[0] = weight_scales_[0][stage + 1];
        next_scales_[1] = weight_scales_[1][stage + 1];
      }
      const auto [weights, xs] = panels();
      await_stage();
      Sums unscaled[kStagePanels];
      begin_products();
      start_panels<N, true>(unscaled[0], unscaled[1], weights, xs, false);
      commit_products();
      await_products<0>();
      const auto* x_scales = static_cast<const float*>(__cvta_shared_to_generic(
          slot_address() + kStagePanels * (plan_.tile_rows + N) * kPanelBytes));
#pragma unroll
      for (int panel = 0; panel < kStagePanels; ++panel) {
        pin(unscaled[panel]);
        if ((stage * kStagePanels + panel) * kPanelBytes < op_.main.row_bytes) {
#pragma unroll
          for (int i = 0; i < N / 2; ++i) {
            const float2 own = scales[Tile::half(i)];
            sums[i] += unscaled[panel][i] * (panel == 0 ? own.x : own.y) *
                       at_column(x_scales + panel * op_.scales.x.stride, i);
          }
        }
      }
      finish_reading();
      share_.barriers.is_free[cursor_.slot].arrive();
      cursor_.advance(plan_.slots);
    }
  }

  /// Leaves each packet's whole sum with its owner. The parts are added in the order of the ranks.
  __device__ void add_up_cluster(Sums& sums) const {
    const int ranks = 1 << plan_.split_bits;
    const auto place = [&](int group) {
      return inbox_ + (packet(group) & -ranks) * kPacketBytes + lane_id() * 16;
    };
#pragma unroll
    for (int group = 0; group < N / 8; ++group) {
      asm volatile(
          "{ .reg .b32 there, barrier; mapa.shared::cluster.u32 there, %0, %2; "
          "mapa.shared::cluster.u32 barrier, %1, %2; "
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [there], "
          "{%3, %4, %5, %6}, [barrier]; }" ::"r"(place(group) + share_.rank * kPacketBytes),
          "r"(has_mail_.address()), "r"(owner(group)), "f"(sums[4 * group]),
          "f"(sums[4 * group + 1]), "f"(sums[4 * group + 2]), "f"(sums[4 * group + 3])
          : "memory");
    }
    has_mail_.wait(0);
#pragma unroll
    for (int group = 0; group < N / 8; ++group) {
      if (owner(group) == share_.rank) {
        const auto* parts = static_cast<const float*>(__cvta_shared_to_generic(place(group)));
        Floats<4> sum = {};
#pragma unroll
        for (int rank = 0; rank < 1 << kMostSplitBits; ++rank) {
          const Floats<4> part =
              rank < ranks ? load<4>(parts + rank * (kPacketBytes / 4)) : Floats<4>{};
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            sum[i] += part[i];
          }
        }
        memcpy(&sums[4 * group], &sum, sizeof(sum));
      }
    }
  }

  /// Sums i and i + 2 are in the same row of the result, and are rounded as a pair.
  __device__ static void round_pairs(Sums& values) {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      if (Tile::half(i) == 0) {
        const uint32_t pair = pack_pair(values[i], values[i + 2]);
        values[i] = low_of(pair);
        values[i + 2] = high_of(pair);
      }
    }
  }

  /// Leaves `values` as they were stored.
  template <bool kBothHalves = true>
  __device__ void store_rounded(Output matrix, Sums& values) const {
    round_pairs(values);
    for_each_result(matrix, [&](int i, Bf16& place) {
      if (kBothHalves || Tile::half(i) == 0) {
        place = __ushort_as_bfloat16(__float_as_uint(values[i]) >> 16);
      }
    });
  }

  __device__ void store(Sums& sums, const Bf16 (&residual)[N / 2], int tile) const {
    if (op_.swiglu) {
      round_pairs(sums);  // as training does
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        sums[i] = Tile::half(i) == 0 ? silu(sums[i]) * sums[i | 2] : 0.0F;
      }
      store_rounded<false>(op_.out, sums);
    } else if (op_.wide_out.data != nullptr) {
      for_each_result(op_.wide_out, [&](int i, float& place) { place = sums[i]; });
    } else {
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        sums[i] += float{residual[i]};
      }
      store_rounded(op_.out, sums);
      if (op_.norm_of_out.weight != nullptr) {
        begin_norm(sums, tile);
      }
    }
  }

  /// Each warp adds up some of the parts, while x is on its way.
  __device__ void add_up_squares() {
    const NormFinish& norm = op_.norm_of_x;
    const auto* squares = reinterpret_cast<const float4*>(norm.squares);
    Floats<4> sum = {};  // of the same four rows each time
    constexpr int kInFlight = N / 8;
    const int count = norm.parts * (N / 4);
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += kInFlight * kWarpgroup) {
      float4 parts[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kWarpgroup < count) {
          parts[i] = __ldcg(squares + first + i * kWarpgroup);
        }
      }
#pragma unroll
      for (const float4& part : parts) {
        sum = {sum[0] + part.x, sum[1] + part.y, sum[2] + part.z, sum[3] + part.w};
      }
    }
#pragma unroll
    for (int distance = N / 4; distance < kWarp; distance *= 2) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sum[i] += __shfl_xor_sync(kAllLanes, sum[i], distance);
      }
    }
    if (lane_id() < N / 4) {
      kernels::store(squares_[warp_id()] + 4 * lane_id(), sum);
    }
    asm volatile("bar.sync 1, %0;" ::"n"(kWarpgroup) : "memory");
#pragma unroll
    for (int i = 0; i < kLaneFactors; ++i) {
      float total = 0;
#pragma unroll
      for (const auto& of_warp : squares_) {
        total += of_warp[(i * kWarp + lane_id()) % N];
      }
      factors_[i] = rsqrtf(total * norm.inverse_width + norm.eps);
    }
  }

  __device__ void finish_norm(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      const int first = i / 2 * 4 + i % 2;  // of the row's two sums
      const float factor =
          __shfl_sync(kAllLanes, factors_[i / 2 * 8 / kWarp], Tile::column(first) % kWarp);
      sums[first] *= factor;
      sums[first + 2] *= factor;
    }
  }

  __device__ void begin_norm(Sums& stored, int tile) const {
    const NormStart& norm = op_.norm_of_out;
    Floats<N / 4> squares = {};
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      squares[i / 4 * 2 + i % 2] += stores(i) ? stored[i] * stored[i] : 0.0F;
      stored[i] *= gains_[Tile::half(i)] + norm.weight_offset;
    }
    store_rounded(norm.weighted, stored);
#pragma unroll
    for (int distance = 4; distance < kWarp; distance *= 2) {
#pragma unroll
      for (int i = 0; i < N / 4; ++i) {
        squares[i] += __shfl_xor_sync(kAllLanes, squares[i], distance);
      }
    }
    float* part = norm.squares.row(tile * kConsumerWarps + warp_id());
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      if (owner(i / 2) == share_.rank && lane_id() < 4) {
        part[Tile::column(i / 2 * 4 + i % 2)] = squares[i];
      }
    }
  }

  const SkinnyGemm& op_;
  const SkinnyPlan& plan_;
  const SkinnyShare& share_;
  Barrier& has_mail_;
  float (&squares_)[kConsumerWarps][N];  // of the rows of x
  uint32_t inbox_;
  Cursor cursor_;

  // Where this thread's sums go in the result, or -1:
  int rows_[N / 4];
  int columns_[2];
  float gains_[2];               // the next norm's weights for those columns
  float factors_[kLaneFactors];  // 1 / RMS of the rows of x, a row to a lane

  const float2* weight_scales_[2];  // of its two rows of the weight, by stage
  float2 next_scales_[2];
};

#endif

}  // namespace inphase::kernels
