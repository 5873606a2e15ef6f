#pragma once

#include "kernels/skinny_mma.cuh"
#include "kernels/strip.cuh"

namespace inphase::kernels {

/// The scales of a K slice of 128: of a thread's two rows, and of each half of the strip's columns.
struct Fp8Scales {
  float rows[2];
  float columns[2];
};

/// Accumulates a K slice of 128 into a strip, from K-major panels of E4M3. It is empty on other
/// cards than Hopper. The slice's own sums need registers too, so it takes one tile at a time.
__device__ inline void add_fp8_products([[maybe_unused]] Strip& sums,
                                        [[maybe_unused]] const Panel& a,
                                        [[maybe_unused]] const Panel (&b)[kStripTiles],
                                        [[maybe_unused]] const Fp8Scales& scales) {
#ifdef INPHASE_HOPPER_CODE
  const uint32_t left = describe_panel(shared_address(&a));
  Floats<Tile::kSize> unscaled = {};
#pragma unroll
  for (int tile = 0; tile < kStripTiles; ++tile) {
    const uint32_t right = describe_panel(shared_address(&b[tile]));
    begin_products();
#pragma unroll
    for (int step = 0; step < kPanelBytes / 32; ++step) {
      start_step<kTile, true>(unscaled, describe_step(left, step), describe_step(right, step),
                              step > 0);
    }
    commit_products();
    await_products<0>();
    pin(unscaled);
#pragma unroll
    for (int i = 0; i < Tile::kSize; ++i) {
      sums.tiles[tile][i] += unscaled[i] * (scales.rows[Tile::half(i)] * scales.columns[tile / 2]);
    }
    pin(unscaled);
  }
#endif
}

}  // namespace inphase::kernels
