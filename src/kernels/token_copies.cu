#include "kernels/common.cuh"
#include "kernels/experts.h"

namespace inphase::kernels {
namespace {

constexpr int kThreads = 256;

__device__ int first_copy_of(const CopyIndex& op, int expert) {
  int first = 0;
  for (int end = op.copies; first < end;) {
    const int middle = (first + end) / 2;
    if (op.sorted[middle] < expert) {
      first = middle + 1;
    } else {
      end = middle;
    }
  }
  return first;
}

/// Run by one warp. The counts are small enough to be exact in float32.
__device__ void count_blocks(const CopyIndex& op) {
  float before = 0;
  for (int first = 0; first <= op.experts; first += kWarp) {
    const int expert = first + lane_id();
    const int copies = expert < op.experts ? op.starts[expert + 1] - op.starts[expert] : 0;
    const auto own = static_cast<float>(blocks_for(copies, kExpertBlockCopies));
    const float reached = before + warp_running_sum(own);
    if (expert <= op.experts) {
      op.first_blocks[expert] = static_cast<int>(reached - own);
    }
    before = __shfl_sync(kAllLanes, reached, kWarp - 1);
  }
}

/// A thread takes a choice, and counts those that come before it.
__global__ void __launch_bounds__(kMostCopiesSortedAtOnce)
    sort_copies_kernel(const int64_t* choices, int count, int16_t* sorted, int64_t* order) {
  __shared__ int keys[kMostCopiesSortedAtOnce];
  const int own = threadIdx.x;
  wait_for_earlier_kernels();
  const int expert = static_cast<int>(choices[own]);
  const int key = keys[own] = expert * kMostCopiesSortedAtOnce + own;
  __syncthreads();
  int place = 0;
#pragma unroll 8
  for (int other = 0; other < count; ++other) {
    place += keys[other] < key ? 1 : 0;
  }
  sorted[place] = static_cast<int16_t>(expert);
  order[place] = own;
}

__global__ void index_copies_kernel(CopyIndex op) {
  wait_for_earlier_kernels();
  if (const int64_t copy = thread_id(); copy < op.copies) {
    op.sources[copy] = static_cast<int>(op.order[copy]) / op.per_row;
    op.places[op.order[copy]] = op.sorted[copy] < op.experts ? static_cast<int>(copy) : -1;
  }
  if (blockIdx.x > 0) {
    return;
  }
  for (int expert = threadIdx.x; expert <= op.experts; expert += kThreads) {
    op.starts[expert] = first_copy_of(op, expert);
  }
  __syncthreads();
  if (warp_id() == 0) {
    count_blocks(op);
  }
}

__global__ void sum_copies_kernel(CopySums op, Output sums) {
  const int64_t row = thread_id() / (op.width / 8);
  const int column = static_cast<int>(thread_id() % (op.width / 8)) * 8;
  wait_for_earlier_kernels();
  if (row >= op.rows) {
    return;
  }
  Floats<8> sum = op.addend.data != nullptr ? load(op.addend.row(row) + column) : Floats<8>{};
#pragma unroll 4
  for (int copy = 0; copy < op.per_row; ++copy) {
    const int place = op.places[row * op.per_row + copy];
    const Floats<8> x = place >= 0 ? load(op.copies.row(place) + column) : Floats<8>{};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sum[i] += x[i];
    }
  }
  store(sums.row(row) + column, sum);
}

}  // namespace

void sort_copies(const int64_t* choices, int count, int16_t* sorted, int64_t* order,
                 cudaStream_t stream) {
  launch(sort_copies_kernel, {dim3(count > 0 ? 1 : 0), dim3(count)}, stream, choices, count, sorted,
         order);
}

void index_copies(const CopyIndex& op, cudaStream_t stream) {
  const dim3 blocks(blocks_for(std::max(op.copies, 1), kThreads));
  launch(index_copies_kernel, {blocks, kThreads}, stream, op);
}

void sum_copies(const CopySums& op, Output sums, cudaStream_t stream) {
  const dim3 blocks(blocks_for(op.rows * op.width / 8, kThreads));
  launch(sum_copies_kernel, {blocks, kThreads}, stream, op, sums);
}

}  // namespace inphase::kernels
