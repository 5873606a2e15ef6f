#pragma once

#include <bit>

#include "kernels/codecs.cuh"
#include "kernels/skinny_mma.cuh"

// A panel of codes in shared memory: 64 rows of a packed weight, 128 bytes of each. Those cover
// several of x's panels, each of which has two runs of columns.
namespace inphase::kernels {

inline constexpr int kRunColumns = 32;  // the least that share a scale
inline constexpr int kPanelRuns = kTile / kRunColumns;

template <typename Codec>
inline constexpr int kCoveredPanels = PlainCodec::kWords / Codec::kWords;
template <typename Codec>
inline constexpr int kCoveredRuns = kCoveredPanels<Codec>* kPanelRuns;

/// The logarithm of the runs that share a scale.
inline int scale_bits_of(const PackedWeight& weight) {
  return std::bit_width(static_cast<unsigned>(weight.block_columns - 1) / kRunColumns);
}

#ifdef INPHASE_HOPPER_CODE

template <typename T>
__device__ T& in_shared(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

/// A warpgroup's view of such a panel, from the columns of one of x's panels on.
template <typename Codec>
class CodePanel {
 public:
  __device__ explicit CodePanel(uint32_t address, int first_panel = 0)
      : row_(address + Tile::row_of_half(0) * kPanelBytes +
             (lane_id() / 4 ^ first_panel * kPieces) * 16) {}

  /// Widens the columns of one of x's panels into wgmma's A fragments. `scale_of(run, half)` gives
  /// the scale of either of that panel's runs in either of the thread's rows.
  ///
  /// The four lanes of a row all read its codes, since x fixes which columns each multiplies.
  template <typename ScaleOf>
  __device__ void widen(int panel, ScaleOf scale_of, uint32_t (&fragments)[kTile / 16][4]) const {
    constexpr int kPieceEights = 4 / Codec::kWords;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint32_t swizzled = row_ ^ (panel * kPieces + piece) * 16;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 codes = in_shared<uint4>(swizzled + half * 8 * kPanelBytes);
        const uint32_t words[4] = {codes.x, codes.y, codes.z, codes.w};
        const auto scale = scale_of(piece * kPanelRuns / kPieces, half);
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
  static constexpr int kPieces = kTile / 8 * Codec::kWords / 4;  // of 16 bytes, for a panel of x

  uint32_t row_;  // with the swizzle of its first piece
};

/// Adds the product of widened columns and a panel of x, given by `describe_panel`.
template <int N>
__device__ void add_widened(Floats<N / 2>& sums, const uint32_t (&fragments)[kTile / 16][4],
                            uint32_t x) {
  begin_products();
#pragma unroll
  for (int step = 0; step < kTile / 16; ++step) {
    start_step<N>(sums, fragments[step], describe_step(x, step));
  }
  commit_products();
  await_products<0>();
}

#endif

}  // namespace inphase::kernels
