// The block at the start of a run of equal targets sums that run, over some of the columns.

#include "kernels/add_rows.h"
#include "kernels/common.cuh"

namespace inphase::kernels {
namespace {

constexpr int kThreads = 128;

/// A thread takes kColumns adjacent columns: 8, or 1 where the rows do not allow vector loads.
template <int kColumns, typename T>
__device__ Floats<kColumns> load_columns(const T* first) {
  if constexpr (kColumns == 1) {
    return {float{*first}};
  } else {
    return load<kColumns>(first);
  }
}

template <typename Sum, typename Row, int kColumns>
__global__ void add_rows_kernel(RowSums op) {
  wait_for_earlier_kernels();
  const int first = blockIdx.x;
  const int target = op.targets[first];
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kColumns;
  if (target < 0 || (first > 0 && op.targets[first - 1] == target) || column >= op.width) {
    return;
  }
  Sum* sums = static_cast<Sum*>(op.sums) + target * op.sums_stride + column;
  const Floats<kColumns> before = load_columns<kColumns>(sums);
  Floats<kColumns> total = {};
  const auto add = [&](const Floats<kColumns>& values) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      total[i] += values[i];
    }
  };
  const Row* rows = static_cast<const Row*>(op.rows) + column;
  for (int index = first; index < op.count && op.targets[index] == target; ++index) {
    add(load_columns<kColumns>(rows + op.sources[index] * op.width));
  }
  add(before);
  if constexpr (kColumns == 1) {
    *sums = total[0];
  } else {
    store(sums, total);
  }
}

template <int kColumns>
void launch_for(const RowSums& op, cudaStream_t stream) {
  const auto kernel = op.float_rows   ? add_rows_kernel<float, float, kColumns>
                      : op.float_sums ? add_rows_kernel<float, Bf16, kColumns>
                                      : add_rows_kernel<Bf16, Bf16, kColumns>;
  launch_early(kernel, {dim3(op.count, blocks_for(op.width, kThreads * kColumns)), kThreads},
               stream, op);
}

bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

}  // namespace

void add_rows(const RowSums& op, cudaStream_t stream) {
  if (op.width % 8 == 0 && op.sums_stride % 8 == 0 && is_aligned(op.sums) && is_aligned(op.rows)) {
    launch_for<8>(op, stream);
  } else {
    launch_for<1>(op, stream);
  }
}

}  // namespace inphase::kernels
