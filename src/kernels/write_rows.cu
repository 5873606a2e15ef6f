#include "kernels/common.cuh"
#include "kernels/write_rows.h"

namespace inphase::kernels {
namespace {

constexpr int kThreads = 128;

__global__ void write_rows_kernel(RowWrites op) {
  wait_for_earlier_kernels();
  const int64_t target = op.targets[blockIdx.x];
  for (int column = 8 * threadIdx.x; target >= 0 && column < op.width; column += 8 * kThreads) {
    store(op.table.row(target) + column, load(op.rows.row(blockIdx.x) + column));
  }
}

}  // namespace

void write_rows(const RowWrites& op, cudaStream_t stream) {
  launch(write_rows_kernel, {dim3(op.count), kThreads}, stream, op);
}

}  // namespace inphase::kernels
