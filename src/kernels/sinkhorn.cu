#include "kernels/common.cuh"
#include "kernels/sinkhorn.h"

// A thread takes one element, so a matrix is half a warp.
namespace inphase::kernels {
namespace {

constexpr int kThreads = 128;
constexpr int kElements = kSinkhornSide * kSinkhornSide;

/// The sum of the thread's column for an even step, and of its row for an odd one.
__device__ float sum_for(int step, float x) {
  const int distance = step % 2 == 0 ? kSinkhornSide : 1;
  x += __shfl_xor_sync(kAllLanes, x, distance);
  return x + __shfl_xor_sync(kAllLanes, x, 2 * distance);
}

__device__ float softmax_of_row(float logit) {
  const float weight = expf(logit - warp_reduce<Max>(logit, kSinkhornSide));
  return weight / warp_reduce(weight, kSinkhornSide);
}

__device__ int steps(const Sinkhorn& op) {
  return 2 * op.rounds - 1;
}

/// Threads past the end repeat the last matrix, so that whole warps shuffle.
__device__ int64_t own_element(const Sinkhorn& op) {
  return min(thread_id() / kElements, op.count - 1) * kElements + threadIdx.x % kElements;
}

__global__ void forward_kernel(Sinkhorn op, float* matrices) {
  wait_for_earlier_kernels();
  float x = softmax_of_row(op.logits[own_element(op)]) + op.eps;
  for (int step = 0; step < steps(op); ++step) {
    x /= sum_for(step, x) + op.eps;
  }
  if (thread_id() < op.count * kElements) {
    matrices[thread_id()] = x;
  }
}

__global__ void backward_kernel(Sinkhorn op, const float* d_matrices, float* d_logits) {
  wait_for_earlier_kernels();
  const float probability = softmax_of_row(op.logits[own_element(op)]);
  float divisors[2 * kMostSinkhornRounds];
  float x = probability + op.eps;
  for (int step = 0; step < steps(op); ++step) {
    divisors[step] = sum_for(step, x) + op.eps;
    x /= divisors[step];
  }
  float grad = d_matrices[own_element(op)];
  for (int step = steps(op) - 1; step >= 0; --step) {
    grad = (grad - sum_for(step, grad * x)) / divisors[step];
    x *= divisors[step];
  }
  grad = probability * (grad - warp_reduce(grad * probability, kSinkhornSide));
  if (thread_id() < op.count * kElements) {
    d_logits[thread_id()] = grad;
  }
}

Grid grid_of(const Sinkhorn& op) {
  return {dim3(blocks_for(op.count * kElements, kThreads)), kThreads};
}

}  // namespace

void sinkhorn_forward(const Sinkhorn& op, float* matrices, cudaStream_t stream) {
  launch(forward_kernel, grid_of(op), stream, op, matrices);
}

void sinkhorn_backward(const Sinkhorn& op, const float* d_matrices, float* d_logits,
                       cudaStream_t stream) {
  launch(backward_kernel, grid_of(op), stream, op, d_matrices, d_logits);
}

}  // namespace inphase::kernels
