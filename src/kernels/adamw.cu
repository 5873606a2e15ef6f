#include "kernels/adamw.h"
#include "kernels/common.cuh"

namespace inphase::kernels {
namespace {

constexpr int kThreads = 256;

template <typename T, int N>
struct alignas(sizeof(T) * N) Group {
  T values[N];
};

template <typename T, int N>
__device__ Group<T, N>& group_at(const void* array, int64_t index) {
  return static_cast<Group<T, N>*>(const_cast<void*>(array))[index];
}

/// SplitMix64 at a counter.
__device__ uint64_t random_bits(uint64_t seed, int64_t counter) {
  uint64_t x = seed + static_cast<uint64_t>(counter) * kRoundingStride;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

// A moment is stored as float32, or as the bits of a bfloat16.
__device__ float read_moment(float stored) {
  return stored;
}
__device__ float read_moment(uint16_t stored) {
  return low_of(stored);
}
__device__ void write_moment(float& stored, float value, uint16_t /*noise*/) {
  stored = value;
}
__device__ void write_moment(uint16_t& stored, float value, uint16_t noise) {
  stored = (__float_as_uint(value) + noise) >> 16;
}

/// Each thread takes N adjacent elements.
template <bool kSplitMaster, typename Moment, int N>
__global__ void adamw_kernel(AdamWTensors tensors, AdamWStep step) {
  wait_for_earlier_kernels();
  const int64_t index = thread_id();
  if (index * N >= tensors.count) {
    return;
  }
  const Group<float, N> grad = group_at<float, N>(tensors.grad, index);
  Group<Moment, N> means = group_at<Moment, N>(tensors.mean, index);
  Group<Moment, N> squares = group_at<Moment, N>(tensors.square, index);
  Group<float, N> masters;
  Group<uint16_t, N> high;
  Group<int16_t, N> low;
  if constexpr (kSplitMaster) {
    high = group_at<uint16_t, N>(tensors.weights, index);
    low = group_at<int16_t, N>(tensors.low_bits, index);
  } else {
    masters = group_at<float, N>(tensors.weights, index);
  }

#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float g = grad.values[i] * step.grad_scale;
    const float mean = step.beta1 * read_moment(means.values[i]) + (1 - step.beta1) * g;
    const float square = step.beta2 * read_moment(squares.values[i]) + (1 - step.beta2) * g * g;
    const uint64_t noise = random_bits(step.rounding_seed, (index * N + i) / 2) >> (i % 2 * 32);
    write_moment(means.values[i], mean, noise);
    write_moment(squares.values[i], square, noise >> 16);

    float master = kSplitMaster ? __uint_as_float((uint32_t{high.values[i]} << 16) + low.values[i])
                                : masters.values[i];
    const float direction =
        mean * step.mean_correction / (sqrtf(square * step.square_correction) + step.eps);
    master -= step.lr * (direction + step.weight_decay * master);
    masters.values[i] = master;
    high.values[i] = (__float_as_uint(master) + 0x8000U) >> 16;
    low.values[i] = static_cast<int16_t>(__float_as_uint(master));
  }

  group_at<Moment, N>(tensors.mean, index) = means;
  group_at<Moment, N>(tensors.square, index) = squares;
  if constexpr (kSplitMaster) {
    group_at<uint16_t, N>(tensors.weights, index) = high;
    group_at<int16_t, N>(tensors.low_bits, index) = low;
  } else {
    group_at<float, N>(tensors.weights, index) = masters;
  }
}

template <int N>
void start(const AdamWTensors& tensors, const AdamWStep& step, cudaStream_t stream) {
  const bool split = tensors.low_bits != nullptr;
  const auto kernel =
      tensors.bf16_moments
          ? (split ? adamw_kernel<true, uint16_t, N> : adamw_kernel<false, uint16_t, N>)
          : (split ? adamw_kernel<true, float, N> : adamw_kernel<false, float, N>);
  launch(kernel, {dim3(blocks_for(tensors.count, kThreads * N)), kThreads}, stream, tensors, step);
}

}  // namespace

void adamw_update(const AdamWTensors& tensors, const AdamWStep& step, cudaStream_t stream) {
  if (tensors.count % 4 == 0) {
    start<4>(tensors, step, stream);
  } else {
    start<1>(tensors, step, stream);
  }
}

}  // namespace inphase::kernels
