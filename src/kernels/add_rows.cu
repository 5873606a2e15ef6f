// The block at the start of a run of equal targets sums that run, over some of the columns.

#include "kernels/add_rows.h"
#include "kernels/common.cuh"

namespace inphase::kernels {
namespace {

constexpr int kThreads = 128;
constexpr int kColumns = 4;  // for each thread

template <typename Sum, typename Row>
__global__ void add_rows_kernel(RowSums op) {
  wait_for_earlier_kernels();
  const int first = blockIdx.x;
  const int target = op.targets[first];
  if (target < 0 || (first > 0 && op.targets[first - 1] == target)) {
    return;
  }
  const auto column = [&](int i) -> int {
    return (blockIdx.y * kColumns + i) * kThreads + threadIdx.x;
  };
  Floats<kColumns> total = {};
  for (int index = first; index < op.count && op.targets[index] == target; ++index) {
    const Row* row = static_cast<const Row*>(op.rows) + op.sources[index] * op.width;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      total[i] += column(i) < op.width ? float{row[column(i)]} : 0.0F;
    }
  }
  Sum* sums = static_cast<Sum*>(op.sums) + target * op.sums_stride;
#pragma unroll
  for (int i = 0; i < kColumns; ++i) {
    if (column(i) < op.width) {
      sums[column(i)] = float{sums[column(i)]} + total[i];
    }
  }
}

}  // namespace

void add_rows(const RowSums& op, cudaStream_t stream) {
  const auto kernel = op.float_rows   ? add_rows_kernel<float, float>
                      : op.float_sums ? add_rows_kernel<float, Bf16>
                                      : add_rows_kernel<Bf16, Bf16>;
  launch(kernel, {dim3(op.count, blocks_for(op.width, kThreads * kColumns)), kThreads}, stream, op);
}

}  // namespace inphase::kernels
