#include "kernels/hopper_attention.cuh"

namespace inphase::kernels {
namespace {

constexpr int kStatsThreads = 256;

template <int kWidth>
__global__ void query_stats_kernel(PackedAttention op, Input d_output, QueryStats* all_notes) {
  constexpr int kRowLanes = kWidth / 8;
  constexpr int kSweepRows = kStatsThreads / kRowLanes;
  wait_for_earlier_kernels();
  const AttentionChunk chunk = op.query_chunks[blockIdx.x / op.query_heads];
  const int head = blockIdx.x % op.query_heads;
  const int column = head * kWidth + threadIdx.x % kRowLanes * 8;
  const int own_row = threadIdx.x / kRowLanes;
  const int first_row = chunk.query_begin + chunk.index * kTile;
  const int rows = chunk.query_count - chunk.index * kTile;
  QueryStats& stats = all_notes[scratch_index(op, chunk, chunk.index, head)];
  Floats<kTile / kSweepRows> products;
#pragma unroll
  for (int i = 0; i < kTile / kSweepRows; ++i) {
    const int row = first_row + min(i * kSweepRows + own_row, rows - 1);
    products[i] = dot(load(op.output.row(row) + column), load(d_output.row(row) + column));
  }
#pragma unroll
  for (int i = 0; i < kTile / kSweepRows; ++i) {
    const float product = warp_reduce(products[i], kRowLanes);
    if (threadIdx.x % kRowLanes == 0) {
      stats.output_dot[i * kSweepRows + own_row] = product;
    }
  }
  if (const int row = threadIdx.x; row < kTile) {
    stats.log_sum[row] = row < rows
                             ? op.log_sums[int64_t{head} * op.query_rows + first_row + row] * kLog2E
                             : INFINITY;
  }
  if (threadIdx.x == 0) {
    stats.first_pair = chunk.first_pair;
  }
}

}  // namespace

void find_query_stats(const PackedAttention& op, Input d_output, QueryStats* stats,
                      cudaStream_t stream) {
  const auto kernel = op.width == 64    ? query_stats_kernel<64>
                      : op.width == 128 ? query_stats_kernel<128>
                                        : query_stats_kernel<256>;
  launch_early(kernel, {dim3(op.query_chunk_count * op.query_heads), kStatsThreads}, stream, op,
               d_output, stats);
}

}  // namespace inphase::kernels
