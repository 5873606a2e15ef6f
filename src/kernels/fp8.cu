#include <cuda_fp8.h>

#include "kernels/common.cuh"
#include "kernels/fp8.h"

// A block takes 128x128 values, and each of its threads 8x8.
namespace inphase::kernels {
namespace {

constexpr int kSide = kFp8Block / 8;
constexpr int kThreads = kSide * kSide;

struct Scale {
  /// E4M3's maximum, 448, is 1.75 * 2^8, so a mantissa above 1.75 carries into the exponent.
  __device__ static Scale of(float peak) {
    return {max(static_cast<int>((__float_as_uint(peak) + 0x1fffffU) >> 23) - 8, 1)};
  }

  __device__ float value() const { return __int_as_float(exponent << 23); }
  __device__ float inverse() const { return __int_as_float((254 - exponent) << 23); }

  int exponent;
};

template <typename Value>
__device__ uint2 round_eight(Value value, Scale scale) {
  const auto pair = [&](int i) -> uint32_t {
    const float2 scaled = {value(i) * scale.inverse(), value(i + 1) * scale.inverse()};
    return __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E4M3);
  };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

struct Square {
  Packed<8> rows[8];

  __device__ float at(int row, int column) const {
    const uint32_t pair = rows[row].pairs[column / 2];
    return column % 2 == 0 ? low_of(pair) : high_of(pair);
  }

  __device__ float row_peak(int row) const {
    float peak = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      peak = fmaxf(peak, fabsf(at(row, i)));
    }
    return peak;
  }

  __device__ float column_peak(int column) const {
    float peak = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      peak = fmaxf(peak, fabsf(at(i, column)));
    }
    return peak;
  }
};

/// Where a thread's square lies in its block, and the block in the matrix.
struct Place {
  int down = static_cast<int>(threadIdx.x) / kSide;
  int across = static_cast<int>(threadIdx.x) % kSide;
  int row_block = static_cast<int>(from_the_end(blockIdx.y, gridDim.y));
  int column_block = static_cast<int>(blockIdx.x);
};

__device__ void store_scale(const Fp8Rows& out, bool square, int row, int block, Scale scale) {
  if (!square || row % kFp8Block == 0) {
    out.scales[(square ? row / kFp8Block : row) * out.row_step + block * out.block_step] =
        scale.value();
  }
}

template <bool kSquare>
__device__ void store_plain(const Fp8Rows& out, const Square& x, float block_peak) {
  const Place place;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = place.row_block * kFp8Block + place.down * 8 + i;
    const Scale scale = Scale::of(kSquare ? block_peak : warp_reduce<Max>(x.row_peak(i), kSide));
    if (row < out.rows) {
      uint8_t* values = out.values + row * out.stride + place.column_block * kFp8Block;
      reinterpret_cast<uint2*>(values)[place.across] =
          round_eight([&](int column) { return x.at(i, column); }, scale);
      if (place.across == 0) {
        store_scale(out, kSquare, row, place.column_block, scale);
      }
    }
  }
}

template <bool kSquare>
__device__ void store_transposed(const Fp8Rows& out, const Square& x, float block_peak) {
  __shared__ alignas(16) float peaks[kSide + 1][kFp8Block];
  __shared__ uint2 staged[kFp8Block][kSide];
  const Place place;
  if constexpr (!kSquare) {
    Floats<8> own;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      own[i] = x.column_peak(i);
    }
    store(peaks[place.down] + place.across * 8, own);
    __syncthreads();
  }
  if (threadIdx.x < kFp8Block) {
    float peak = block_peak;
    for (int down = 0; down < kSide && !kSquare; ++down) {
      peak = fmaxf(peak, peaks[down][threadIdx.x]);
    }
    peaks[kSide][threadIdx.x] = peak;
    const int row = place.column_block * kFp8Block + static_cast<int>(threadIdx.x);
    if (row < out.rows) {
      store_scale(out, kSquare, row, place.row_block, Scale::of(peak));
    }
  }
  __syncthreads();

  // An XOR swizzle avoids bank conflicts on both the writes and the reads.
  const Floats<8> column_peaks = load(peaks[kSide] + place.across * 8);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    staged[place.across * 8 + i][place.down ^ place.across] =
        round_eight([&](int row) { return x.at(row, i); }, Scale::of(column_peaks[i]));
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = place.column_block * kFp8Block + place.down * 8 + i;
    if (row < out.rows) {
      uint8_t* values = out.values + row * out.stride + place.row_block * kFp8Block;
      reinterpret_cast<uint2*>(values)[place.across] =
          staged[place.down * 8 + i][place.across ^ place.down];
    }
  }
}

template <bool kSquare>
__global__ void __launch_bounds__(kThreads) round_kernel(Fp8Rounding op) {
  const Place place;
  const int column = place.column_block * kFp8Block + place.across * 8;
  wait_for_earlier_kernels();
  Square x = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int row = place.row_block * kFp8Block + place.down * 8 + i;
    if (row < op.rows && column < op.columns) {
      x.rows[i] = load_packed(op.x.row(row) + column);
    }
  }
  float block_peak = 0;
  if constexpr (kSquare) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      block_peak = fmaxf(block_peak, x.row_peak(i));
    }
    block_peak = block_reduce<Max>(block_peak);
  }
  if (op.plain.values != nullptr) {
    store_plain<kSquare>(op.plain, x, block_peak);
  }
  if (op.transposed.values != nullptr) {
    store_transposed<kSquare>(op.transposed, x, block_peak);
  }
}

/// Rounded to bfloat16, as training's weighed activations are.
__device__ Floats<8> weighed(Floats<8> x, float weight) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    x[i] = Bf16{x[i] * weight};
  }
  return x;
}

/// Of a 1x128 block of which each of 16 lanes has 8 values.
__device__ Scale scale_of_run(const Floats<8>& x) {
  float peak = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    peak = fmaxf(peak, fabsf(x[i]));
  }
  return Scale::of(warp_reduce<Max>(peak, kSide));
}

/// For a decode step's few rows, where latency dominates: each thread takes only 8 values.
__global__ void round_runs_kernel(Fp8Rounding op) {
  const int row = blockIdx.y * (blockDim.x / kSide) + threadIdx.x / kSide;
  const int column = blockIdx.x * kFp8Block + threadIdx.x % kSide * 8;
  wait_for_earlier_kernels();
  Floats<8> x = row < op.rows && column < op.columns ? load(op.x.row(row) + column) : Floats<8>{};
  if (op.gate.data != nullptr && row < op.rows) {
    x = weighed(x, sigmoid(*op.gate.row(row)));
  }
  const Scale scale = scale_of_run(x);
  *reinterpret_cast<uint2*>(op.plain.values + row * op.plain.stride + column) =
      round_eight([&](int i) { return x[i]; }, scale);
  if (threadIdx.x % kSide == 0) {
    store_scale(op.plain, /*square=*/false, row, blockIdx.x, scale);
  }
}

/// The row of a copy: its token's, among those of the first copy that goes to the same expert.
__device__ int row_of_copy(const Fp8Emulation& op, int copy) {
  const int64_t expert = op.choices[copy];
  int first = copy;
  for (int other = lane_id(); other < copy; other += kWarp) {
    first = op.choices[other] == expert ? min(first, other) : first;
  }
  return __reduce_min_sync(kAllLanes, first) * op.rows + copy / op.per_token;
}

/// A warp takes two 1x128 blocks of a row, or of a copy's.
__global__ void emulate_kernel(Fp8Emulation op, Output out) {
  const int column = static_cast<int>(thread_id()) * 8;
  const int item = static_cast<int>(blockIdx.y);
  wait_for_earlier_kernels();
  const int row = op.choices != nullptr ? row_of_copy(op, item) : item;
  Floats<8> x = column < op.columns ? load(op.x.row(row) + column) : Floats<8>{};
  if (op.choices != nullptr) {
    x = weighed(x, op.weights[item]);
  }
  const Scale scale = scale_of_run(x);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    x[i] = static_cast<float>(__nv_fp8_e4m3(x[i] * scale.inverse())) * scale.value();
  }
  if (column < op.columns) {
    store(out.row(row) + column, x);
  }
}

}  // namespace

void emulate_fp8(const Fp8Emulation& op, Output out, cudaStream_t stream) {
  constexpr int kBlockThreads = 2 * kWarp;
  const dim3 blocks(blocks_for(op.columns / 8, kBlockThreads),
                    op.rows * (op.choices != nullptr ? op.per_token : 1));
  launch(emulate_kernel, {blocks, kBlockThreads}, stream, op, out);
}

void round_to_fp8(const Fp8Rounding& op, cudaStream_t stream) {
  if (!op.square_blocks && op.transposed.values == nullptr && op.rows <= 2 * kFp8Block) {
    constexpr int kBlockRows = 4;
    const dim3 blocks(blocks_for(op.columns, kFp8Block), op.plain.rows / kBlockRows);
    launch(round_runs_kernel, {blocks, kBlockRows * kSide}, stream, op);
    return;
  }
  const dim3 blocks(blocks_for(op.columns, kFp8Block), blocks_for(op.rows, kFp8Block));
  launch(op.square_blocks ? round_kernel<true> : round_kernel<false>, {blocks, kThreads}, stream,
         op);
}

}  // namespace inphase::kernels
