#pragma once

#include "kernels/mma.cuh"

// 64x64 matrices in shared memory, in the registers of a warpgroup (four warps), and on their way
// through global memory.
namespace inphase::kernels {

inline constexpr int kTile = 64;
inline constexpr int kWarpgroup = 4 * kWarp;

__device__ inline int warpgroup_id() {
  return static_cast<int>(threadIdx.x / kWarpgroup);
}

/// A 64x64 tile in shared memory, in wgmma's 128-byte swizzle, which also avoids bank conflicts.
struct alignas(1024) Panel {
  Bf16 data[kTile * kTile];

  __device__ static int offset(int row, int column) {
    return row * kTile + ((column / 8) ^ (row % 8)) * 8 + column % 8;
  }
  __device__ Bf16* at(int row, int column) { return data + offset(row, column); }
  __device__ const Bf16* at(int row, int column) const { return data + offset(row, column); }
};

/// Marks a Panel or a StoredPanel as a transposed MMA operand.
template <typename P>
struct Transposed {
  const P& panel;
};
template <typename P>
Transposed(const P&) -> Transposed<P>;

/// A 64x64 float32 accumulator in registers. Each warp has 16 rows, and each thread parts of two.
struct Tile {
  static constexpr int kSize = 32;
  float values[kSize];

  /// Which of the thread's two rows value i is in.
  __device__ static constexpr int half(int i) { return i / 2 % 2; }
  __device__ static int row_of_half(int half) {
    return warp_id() % 4 * 16 + half * 8 + lane_id() / 4;
  }
  __device__ static int row(int i) { return row_of_half(half(i)); }
  __device__ static int column(int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

/// A Tile rounded to bfloat16, which is the MMA's A fragment.
struct Operand {
  uint32_t pairs[Tile::kSize / 2];

  __device__ float operator[](int i) const {
    return i % 2 == 0 ? low_of(pairs[i / 2]) : high_of(pairs[i / 2]);
  }
};

/// A 64x64 tile laid out as 8x8 blocks, which warps store to global memory straight from registers.
/// Copied unchanged to shared memory, it is a valid MMA operand.
struct alignas(16) StoredPanel {
  Bf16 data[kTile * kTile];

  __device__ static int offset(int row, int column) {
    const int block = row / 8 * 8 + column / 8;
    return block * 64 + row % 8 * 8 + column % 8;
  }
  __device__ Bf16* at(int row, int column) { return data + offset(row, column); }
  __device__ const Bf16* at(int row, int column) const { return data + offset(row, column); }
};

/// Sets value i to `value(i)`.
template <typename Function>
__device__ void assign(Tile& tile, Function value) {
#pragma unroll
  for (int i = 0; i < Tile::kSize; ++i) {
    tile[i] = value(i);
  }
}

template <typename Function>
__device__ Operand make_operand(Function value) {
  Operand operand;
#pragma unroll
  for (int i = 0; i < Tile::kSize; i += 2) {
    operand.pairs[i / 2] = pack_pair(value(i), value(i + 1));
  }
  return operand;
}

__device__ inline Operand to_operand(const Tile& tile) {
  return make_operand([&](int i) { return tile[i]; });
}

/// The entry of a vector in shared memory for the column of value i; a pair costs one load.
__device__ inline float at_column(const float* vector, int i) {
  const float2 pair = *reinterpret_cast<const float2*>(vector + Tile::column(i - i % 2));
  return i % 2 == 0 ? pair.x : pair.y;
}

__device__ inline void scale(Tile& tile, float factor) {
  assign(tile, [&](int i) { return tile[i] * factor; });
}

__device__ inline void scale_columns(Tile& tile, const float* factors) {
  assign(tile, [&](int i) { return tile[i] * at_column(factors, i); });
}

/// The dot products of this thread's two rows with the same rows of `other`.
__device__ inline Floats<2> row_dots(const Tile& tile, const Operand& other) {
  Floats<2> sums = {};
#pragma unroll
  for (int i = 0; i < Tile::kSize; ++i) {
    sums[Tile::half(i)] += tile[i] * other[i];
  }
  return {warp_reduce(sums[0], 4), warp_reduce(sums[1], 4)};
}

// Between registers and shared memory.

__device__ inline Operand load_operand(const Panel& panel) {
  Operand operand;
  const int row = warp_id() % 4 * 16 + lane_id() % 16;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    load_8x8s<false>(operand.pairs + 4 * step, panel.at(row, step * 16 + lane_id() / 16 * 8));
  }
  return operand;
}

/// From a Panel or a StoredPanel.
template <typename Source>
__device__ Operand load_transposed(const Source& source) {
  Operand operand;
  const int column = warp_id() % 4 * 16 + lane_id() / 8 % 2 * 8;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const int row = step * 16 + lane_id() / 16 * 8 + lane_id() % 8;
    load_8x8s<true>(operand.pairs + 4 * step, source.at(row, column));
  }
  return operand;
}

template <typename P>
__device__ Operand load_operand(Transposed<P> source) {
  return load_transposed(source.panel);
}

/// Into a Panel or a StoredPanel.
template <typename Destination>
__device__ void store_operand(Destination& destination, const Operand& operand) {
#pragma unroll
  for (int i = 0; i < Tile::kSize; i += 2) {
    *reinterpret_cast<uint32_t*>(destination.at(Tile::row(i), Tile::column(i))) =
        operand.pairs[i / 2];
  }
}

/// Each warp writes just the 16 columns that `load_transposed` has it read.
__device__ inline void store_transposed(Panel& panel, const Operand& operand) {
#if __CUDA_ARCH__ >= 900
  const int column = warp_id() % 4 * 16 + lane_id() / 8 % 2 * 8;
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const int row = step * 16 + lane_id() / 16 * 8 + lane_id() % 8;
    store_8x8s_transposed(panel.at(row, column), operand.pairs + 4 * step);
  }
#else
#pragma unroll
  for (int block = 0; block < Tile::kSize / 2; ++block) {
    const int row = block / 2 * 8 + lane_id() / 4;
    const int column = warp_id() % 4 * 16 + block % 2 * 8 + lane_id() % 4 * 2;
    *reinterpret_cast<uint32_t*>(panel.at(row, column)) = transpose_8x8(operand.pairs[block]);
  }
#endif
}

// Between registers and a float32 matrix in global memory.

__device__ inline Tile load_tile(const float* matrix, int stride) {
  Tile tile;
#pragma unroll
  for (int i = 0; i < Tile::kSize; i += 2) {
    const auto pair =
        *reinterpret_cast<const float2*>(matrix + Tile::row(i) * stride + Tile::column(i));
    tile[i] = pair.x;
    tile[i + 1] = pair.y;
  }
  return tile;
}

__device__ inline void store_tile(float* matrix, int stride, const Tile& tile) {
#pragma unroll
  for (int i = 0; i < Tile::kSize; i += 2) {
    *reinterpret_cast<float2*>(matrix + Tile::row(i) * stride + Tile::column(i)) = {tile[i],
                                                                                    tile[i + 1]};
  }
}

}  // namespace inphase::kernels
