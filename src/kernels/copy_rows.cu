#include "kernels/common.cuh"
#include "kernels/copy_rows.h"

namespace inphase::kernels {
namespace {

constexpr int kThreads = 128;

__device__ void copy_row(Bf16* to, const Bf16* from, int width) {
  for (int column = 8 * threadIdx.x; column < width; column += 8 * kThreads) {
    *reinterpret_cast<uint4*>(to + column) = *reinterpret_cast<const uint4*>(from + column);
  }
}

__global__ void write_rows_kernel(RowWrites op) {
  wait_for_earlier_kernels();
  if (const int64_t target = op.targets[blockIdx.x]; target >= 0) {
    copy_row(op.table.row(target), op.rows.row(blockIdx.x), op.width);
  }
}

__global__ void read_rows_kernel(RowReads op) {
  wait_without_starting_next();
  start_next_kernel();
  copy_row(op.rows.row(blockIdx.x), op.table.row(op.sources[blockIdx.x]), op.width);
}

}  // namespace

void write_rows(const RowWrites& op, cudaStream_t stream) {
  launch(write_rows_kernel, {dim3(op.count), kThreads}, stream, op);
}

void read_rows(const RowReads& op, cudaStream_t stream) {
  launch(read_rows_kernel, {dim3(op.count), kThreads}, stream, op);
}

}  // namespace inphase::kernels
