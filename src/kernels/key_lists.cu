#include "kernels/chunk.h"
#include "kernels/common.cuh"
#include "kernels/key_lists.h"

// A block takes a row.
namespace inphase::kernels {
namespace {

constexpr int kThreads = 256;

__global__ void find_cache_rows_kernel(CachedTokens op, int64_t* cache_rows) {
  wait_for_earlier_kernels();
  const int own = op.positions[blockIdx.x];
  const int32_t* pages = op.page_table.row(blockIdx.x);
  for (int index = threadIdx.x; index < op.count; index += kThreads) {
    const int position = op.block_length == 0 ? own : (index + 1) * op.block_length - 1;
    cache_rows[int64_t{blockIdx.x} * op.count + index] =
        position < 0 || position > own
            ? -1
            : int64_t{pages[position / kPageTokens]} * kPageTokens + position % kPageTokens;
  }
}

__global__ void pad_picks_kernel(PickPadding op) {
  wait_for_earlier_kernels();
  int last_eight = 0;
  for (int index = threadIdx.x; index < op.padded_count; index += kThreads) {
    const int pick = index < op.count ? op.picks.row(blockIdx.x)[index] : -1;
    op.padded[int64_t{blockIdx.x} * op.padded_count + index] = pick;
    last_eight = pick >= 0 ? index / 8 : last_eight;
  }
  const float highest = block_reduce<Max>(static_cast<float>(last_eight));
  if (threadIdx.x == 0) {
    op.used[blockIdx.x] = (static_cast<int>(highest) + 1) * 8;
  }
}

}  // namespace

void find_cache_rows(const CachedTokens& op, int64_t* cache_rows, cudaStream_t stream) {
  launch(find_cache_rows_kernel, {dim3(op.rows), kThreads}, stream, op, cache_rows);
}

void pad_picks(const PickPadding& op, cudaStream_t stream) {
  launch(pad_picks_kernel, {dim3(op.queries), kThreads}, stream, op);
}

}  // namespace inphase::kernels
