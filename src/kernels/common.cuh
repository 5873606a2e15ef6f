#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "kernels/types.h"

namespace inphase::kernels {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;
inline constexpr float kLog2E = 1.4426950408889634F;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
  }
}

__host__ __device__ constexpr int64_t blocks_for(int64_t work, int64_t per_block) {
  return (work + per_block - 1) / per_block;
}

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  unsigned cluster = 1;  // the thread block cluster's size; above 1 only on Hopper
};

/// Where Hopper's programmatic dependent launch (PDL) may start a kernel while earlier ones still
/// run. Every kernel calls `wait_for_earlier_kernels` before touching what they read or write.
enum class EarlyStart { kInGraphs, kAnywhere };

/// How a kernel is launched on this card and stream. It also raises the kernel's limit of dynamic
/// shared memory as far as the grid needs.
class LaunchConfig {
 public:
  LaunchConfig(const void* kernel, const Grid& grid, cudaStream_t stream, EarlyStart early);
  LaunchConfig(const LaunchConfig&) = delete;
  LaunchConfig& operator=(const LaunchConfig&) = delete;

  const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttribute attributes_[3] = {};
  cudaLaunchConfig_t config_;
};

/// The kernel may read weights before it waits, since nothing in a decode step's graph writes them.
template <EarlyStart kEarly = EarlyStart::kInGraphs, typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, cudaStream_t stream, Arguments... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0) {
    return;
  }
  const LaunchConfig config(reinterpret_cast<const void*>(kernel), grid, stream, kEarly);
  check(cudaLaunchKernelEx(config.get(), kernel, arguments...));
}

/// For a kernel in which every thread waits before it touches any global memory. That is safe
/// after any other kernel, so in training too its launch overlaps the end of the one before.
template <typename... Parameters, typename... Arguments>
void launch_early(void (*kernel)(Parameters...), Grid grid, cudaStream_t stream,
                  Arguments... arguments) {
  launch<EarlyStart::kAnywhere>(kernel, grid, stream, arguments...);
}

/// The PDL trigger: the next kernel may start once every block has called this or exited.
__device__ inline void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Waits until all earlier kernels' writes are visible.
__device__ inline void wait_without_starting_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Triggers the next kernel's launch, then waits for the earlier kernels.
__device__ inline void wait_for_earlier_kernels() {
  start_next_kernel();
  wait_without_starting_next();
}

/// Memory-bound kernels process rows in reverse. The previous GEMM wrote the last rows last, so
/// they are still in L2, and the next GEMM then finds the first rows there.
__device__ inline int64_t from_the_end(int64_t index, int64_t count) {
  return count - 1 - index;
}
__device__ inline int block_from_the_end() {
  return static_cast<int>(from_the_end(blockIdx.x, gridDim.x));
}

__device__ inline int lane_id() {
  return static_cast<int>(threadIdx.x % kWarp);
}
__device__ inline int warp_id() {
  return static_cast<int>(threadIdx.x / kWarp);
}
__device__ inline int64_t thread_id() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

__device__ inline void prefetch(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

/// A cache policy for data that passes through L2 once, and should displace nothing there.
__device__ inline uint64_t evict_first() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ inline uint32_t pack_pair(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}
__device__ inline float low_of(uint32_t pair) {
  return __uint_as_float(pair << 16);
}
__device__ inline float high_of(uint32_t pair) {
  return __uint_as_float(pair & 0xffff0000U);
}

/// N adjacent values in registers.
template <int N>
struct Floats {
  float values[N];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

/// N adjacent bfloat16 values, for one vectorised load or store.
template <int N>
struct alignas(2 * N) Packed {
  uint32_t pairs[N / 2];

  __device__ Floats<N> unpack() const {
    Floats<N> x;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      x[2 * i] = low_of(pairs[i]);
      x[2 * i + 1] = high_of(pairs[i]);
    }
    return x;
  }
};

template <int N = 8>
__device__ Packed<N> load_packed(const Bf16* source) {
  using Word = std::conditional_t<N == 8, uint4, std::conditional_t<N == 4, uint2, uint32_t>>;
  const Word word = *reinterpret_cast<const Word*>(source);
  Packed<N> packed;
  memcpy(&packed, &word, sizeof(word));
  return packed;
}

template <int N = 8>
__device__ Floats<N> load(const Bf16* source) {
  return load_packed<N>(source).unpack();
}

template <int N = 8>
__device__ Floats<N> load(const float* source) {
  Floats<N> x;
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(source + i);
    memcpy(&x[i], &four, sizeof(four));
  }
  return x;
}

template <int N>
__device__ void store(Bf16* destination, const Floats<N>& x) {
  if constexpr (N == 8) {
    *reinterpret_cast<uint4*>(destination) = {pack_pair(x[0], x[1]), pack_pair(x[2], x[3]),
                                              pack_pair(x[4], x[5]), pack_pair(x[6], x[7])};
  } else {
    *reinterpret_cast<uint2*>(destination) = {pack_pair(x[0], x[1]), pack_pair(x[2], x[3])};
  }
}

template <int N>
__device__ void store(float* destination, const Floats<N>& x) {
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    *reinterpret_cast<float4*>(destination + i) = {x[i], x[i + 1], x[i + 2], x[i + 3]};
  }
}

template <int N>
__device__ float dot(const Floats<N>& a, const Floats<N>& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    sum = fmaf(a[i], b[i], sum);
  }
  return sum;
}

template <int N>
__device__ float greatest(const Floats<N>& x) {
  float peak = x[0];
#pragma unroll
  for (int i = 1; i < N; ++i) {
    peak = fmaxf(peak, x[i]);
  }
  return peak;
}

__device__ inline float exp2_fast(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}
__device__ inline float exp_fast(float x) {
  return exp2_fast(x * kLog2E);
}
__device__ inline float sigmoid(float x) {
  return __fdividef(1.0F, 1.0F + exp_fast(-x));
}
__device__ inline float silu(float x) {
  return x * sigmoid(x);
}
__device__ inline float silu_derivative(float x) {
  const float s = sigmoid(x);
  return s * (1.0F + x * (1.0F - s));
}
__device__ inline float softplus(float x) {
  return x > 20.0F ? x : log1pf(expf(x));
}

struct Add {
  static constexpr float kIdentity = 0;
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Max {
  static constexpr float kIdentity = -INFINITY;
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Reduces over aligned groups of `lanes` lanes; every lane gets its group's result.
template <typename Op = Add>
__device__ float warp_reduce(float x, int lanes = kWarp) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    if (distance < lanes) {
      x = Op()(x, __shfl_xor_sync(kAllLanes, x, distance));
    }
  }
  return x;
}

/// An inclusive prefix sum over the warp's lanes.
__device__ inline float warp_running_sum(float x) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, x, distance);
    x += lane_id() >= distance ? earlier : 0.0F;
  }
  return x;
}

/// Reduces N values at once over the block, in a fixed order; every thread gets the results.
template <typename Op = Add, int N>
__device__ Floats<N> block_reduce(Floats<N> x) {
  __shared__ float by_warp[N][kWarp];
  const int warps = static_cast<int>(blockDim.x / kWarp);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float partial = warp_reduce<Op>(x[i]);
    if (lane_id() == 0) {
      by_warp[i][warp_id()] = partial;
    }
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    x[i] = warp_reduce<Op>(lane_id() < warps ? by_warp[i][lane_id()] : Op::kIdentity);
  }
  return x;
}

template <typename Op = Add>
__device__ float block_reduce(float x) {
  return block_reduce<Op>(Floats<1>{x})[0];
}

/// In a block whose threads each hold 8 columns of a row of `width`, sums the rows into `sums`.
template <int kThreads>
__device__ void store_column_sums(const Floats<8>& x, int width, float* sums) {
  __shared__ alignas(16) float all[kThreads * 8];
  __syncthreads();
  store(all + threadIdx.x * 8, x);
  __syncthreads();
  for (int column = threadIdx.x; column < width; column += kThreads) {
    float sum = 0;
    for (int index = column; index < kThreads * 8; index += width) {
      sum += all[index];
    }
    sums[column] = sum;
  }
}

}  // namespace inphase::kernels
