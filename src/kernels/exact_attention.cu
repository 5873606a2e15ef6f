// A block of one warpgroup takes up to 64 queries through all of their keys, in order. In a packed
// batch the queries are one head's tokens. In a decode step they are one token's heads.

#include "kernels/exact_attention.h"
#include "kernels/running_softmax.cuh"
#include "kernels/tile_copy.cuh"
#include "kernels/tile_mma.cuh"

namespace inphase::kernels {
namespace {

static_assert(kPageTokens == kTile);
constexpr int kThreads = kWarpgroup;

/// A block's work.
struct Task {
  Input queries;
  Output outputs;
  float* log_sums;  // may be null
  int rows;

  Input keys;
  Input values;
  const int32_t* pages;  // the page of each 64 keys; null if they are contiguous
  int key_count;

  // Query r sees the keys up to first_position + r * position_step.
  int first_position;
  int position_step;
};

__device__ Task task_of(const PackedAttention& op) {
  const AttentionChunk chunk = op.query_chunks[blockIdx.x / op.query_heads];
  const int head = blockIdx.x % op.query_heads;
  const int column = head * op.width;
  const int key_column = head / (op.query_heads / op.key_heads) * op.width;
  const int first = chunk.index * kTile;
  const int row = chunk.query_begin + first;
  return {
      .queries = {op.q.row(row) + column, op.q.stride},
      .outputs = {op.output.row(row) + column, op.output.stride},
      .log_sums = op.log_sums + int64_t{head} * op.query_rows + row,
      .rows = chunk.query_count - first,
      .keys = {op.k.row(chunk.key_begin) + key_column, op.k.stride},
      .values = {op.v.row(chunk.key_begin) + key_column, op.v.stride},
      .pages = nullptr,
      .key_count = min(chunk.key_count, chunk.past() + first + kTile),
      .first_position = chunk.past() + first,
      .position_step = 1,
  };
}

__device__ Task task_of(const CachedAttention& op) {
  const AttentionHeads& heads = op.heads;
  const int group_size = heads.query_heads / heads.key_heads;
  const int row = blockIdx.x / heads.key_heads;
  const int key_head = blockIdx.x % heads.key_heads;
  const int first = blockIdx.y * kTile;
  const int column = (key_head * group_size + first) * heads.width;
  const int key_column = key_head * heads.width;
  return {
      .queries = {op.q.row(row) + column, heads.width},
      .outputs = {op.output.row(row) + column, heads.width},
      .log_sums = nullptr,
      .rows = group_size - first,
      .keys = {op.cache.keys.data + key_column, op.cache.keys.stride},
      .values = {op.cache.values.data + key_column, op.cache.values.stride},
      .pages = op.cache.page_table.row(row),
      .key_count = op.positions[row] + 1,
      .first_position = op.positions[row],
      .position_step = 0,
  };
}

template <int kWidth>
struct Head {
  static constexpr int kPanels = kWidth / kTile;
  Panel panels[kPanels];

  __device__ void fetch(Input matrix, int64_t first_row, int rows) {
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      const int column = i * kTile;
      fetch_rows<kThreads>(panels[i], matrix.row(first_row) + column, matrix.stride, rows);
    }
  }
};

template <int kWidth, int kStages>
struct Storage {
  Head<kWidth> queries;  // later stages the output
  Head<kWidth> keys[kStages];
  Head<kWidth> values[kStages];
};

template <typename Op, int kWidth, typename Mma, int kStages>
__global__ void __launch_bounds__(kThreads, 1) exact_attention_kernel(Op op) {
  constexpr int kPanels = Head<kWidth>::kPanels;
  auto& shared = shared_storage<Storage<kWidth, kStages>>();
  wait_for_earlier_kernels();
  const Task task = task_of(op);
  shared.queries.fetch(task.queries, 0, task.rows);
  end_fetch_group();
  Tile output[kPanels] = {};
  RunningSoftmax<kWidth> softmax;

  const auto fetch = [&](int item, int stage) {
    const int64_t row = int64_t{task.pages != nullptr ? task.pages[item] : item} * kTile;
    shared.keys[stage].fetch(task.keys, row, task.key_count - item * kTile);
    shared.values[stage].fetch(task.values, row, task.key_count - item * kTile);
  };
  const auto work = [&](int item, int stage) {
    Tile scores;
    set_row_products<Mma>(scores, shared.queries.panels, shared.keys[stage].panels);
    Mma::wait(scores);
    if (const int lead = task.first_position - item * kTile; lead < kTile - 1) {
      assign(scores, [&](int i) {
        return Tile::column(i) <= lead + Tile::row(i) * task.position_step ? scores[i] : -INFINITY;
      });
    }
    const Operand weights = softmax.update(scores, output);
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      Mma::add(output[i], weights, shared.values[stage].panels[i]);
    }
#pragma unroll
    for (Tile& tile : output) {
      Mma::wait(tile);
    }
  };
  run_pipeline<kStages>(blocks_for(task.key_count, kTile), fetch, work);
  await_fetches();

  const Floats<2> factors = softmax.finish(task.log_sums, task.rows);
#pragma unroll
  for (int part = 0; part < kPanels; ++part) {
    Panel& staging = shared.queries.panels[part];
    const int column = part * kTile;
    store_operand(staging,
                  make_operand([&](int i) { return output[part][i] * factors[Tile::half(i)]; }));
    __syncthreads();
    store_rows<kThreads>(task.outputs.data + column, task.outputs.stride, task.rows, staging);
  }
}

template <int kWidth, typename Op>
void start(const Op& op, Grid grid, cudaStream_t stream) {
  if (use_hopper_kernels()) {
    grid.shared_bytes = shared_bytes<Storage<kWidth, 3>>();
    launch(exact_attention_kernel<Op, kWidth, HopperMma, 3>, grid, stream, op);
  } else {
    grid.shared_bytes = shared_bytes<Storage<kWidth, 1>>();
    launch(exact_attention_kernel<Op, kWidth, PortableMma, 1>, grid, stream, op);
  }
}

template <typename Op>
void start_at_width(int width, const Op& op, Grid grid, cudaStream_t stream) {
  (width == 64 ? start<64, Op> : width == 128 ? start<128, Op> : start<256, Op>)(op, grid, stream);
}

}  // namespace

void exact_attention(const PackedAttention& op, cudaStream_t stream) {
  start_at_width(op.width, op, {dim3(op.query_chunk_count * op.query_heads), kThreads}, stream);
}

void exact_attention(const CachedAttention& op, cudaStream_t stream) {
  const AttentionHeads& heads = op.heads;
  const dim3 blocks(heads.rows * heads.key_heads,
                    blocks_for(heads.query_heads / heads.key_heads, kTile));
  start_at_width(heads.width, op, {blocks, kThreads}, stream);
}

}  // namespace inphase::kernels
