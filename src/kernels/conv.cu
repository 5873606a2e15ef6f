// A thread takes a few columns and walks down one chunk, with the conv's window in registers.

#include <array>

#include "kernels/common.cuh"
#include "kernels/conv.h"

namespace inphase::kernels {
namespace {

constexpr int kThreads = 128;
constexpr int kColumns = 4;
constexpr int kReach = kConvWidth - 1;

using Values = Floats<kColumns>;

/// A sliding window of the latest kConvWidth rows, oldest first.
struct Window {
  Values rows[kConvWidth] = {};

  __device__ void push(const Values& row) {
#pragma unroll
    for (int i = 0; i < kReach; ++i) {
      rows[i] = rows[i + 1];
    }
    rows[kReach] = row;
  }
};

struct Taps {
  Floats<kConvWidth> of_column[kColumns];

  __device__ Taps(const float* weight, int column) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      of_column[c] = load<kConvWidth>(weight + (column + c) * kConvWidth);
    }
  }

  /// The backward pass applies the taps in reverse, to the window of later gradients.
  template <bool kReversed = false>
  __device__ Values apply(const Window& window) const {
    Values sum = {};
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
#pragma unroll
      for (int tap = 0; tap < kConvWidth; ++tap) {
        sum[c] = fmaf(of_column[c][kReversed ? kReach - tap : tap], window.rows[tap][c], sum[c]);
      }
    }
    return sum;
  }
};

__device__ Window rows_before(const CausalConv& op, const Chunk& chunk, int column) {
  Window window;
#pragma unroll
  for (int i = 0; i < kReach; ++i) {
    const Bf16* row = nullptr;
    if (chunk.first_row > chunk.segment_begin) {
      row = op.x.row(chunk.first_row - kReach + i);
    } else if (op.history_rows != nullptr && op.history_rows[chunk.segment * kReach + i] >= 0) {
      row = op.history.row(op.history_rows[chunk.segment * kReach + i]);
    }
    window.push(row != nullptr ? load<kColumns>(row + column) : Values{});
  }
  return window;
}

/// Rows from `end` on read as zero.
template <int kRows>
__device__ std::array<Packed<kColumns>, kRows> fetch(Input rows, int first, int end, int column) {
  std::array<Packed<kColumns>, kRows> fetched;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    fetched[i] =
        first + i < end ? load_packed<kColumns>(rows.row(first + i) + column) : Packed<kColumns>{};
  }
  return fetched;
}

struct Place {
  int chunk;
  int column;
};

/// Adjacent blocks take the same rows, for memory locality.
__device__ Place locate(const CausalConv& op) {
  const int blocks_per_chunk = blocks_for(op.columns, kThreads * kColumns);
  const int block = block_from_the_end();
  const int thread = threadIdx.x;
  return {block / blocks_per_chunk, (block % blocks_per_chunk * kThreads + thread) * kColumns};
}

__global__ void __launch_bounds__(kThreads) causal_conv_forward_kernel(CausalConv op, Output y) {
  wait_for_earlier_kernels();
  const auto [index, column] = locate(op);
  if (column >= op.columns) {
    return;
  }
  const Chunk chunk = op.chunks[index];
  const int end = min(chunk.first_row + kChunkRows, chunk.segment_end);
  const Taps taps(op.weight, column);
  Window window = rows_before(op, chunk, column);
  constexpr int kRowsInFlight = 8;
  for (int first = chunk.first_row; first < end; first += kRowsInFlight) {
    const auto inputs = fetch<kRowsInFlight>(op.x, first, end, column);
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      window.push(inputs[i].unpack());
      Values result = taps.apply(window);
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        result[c] = silu(result[c]);
      }
      if (first + i < end) {
        store(y.row(first + i) + column, result);
      }
    }
  }
}

/// An input row's gradient depends on the next kReach outputs, so the loop reads that far into the
/// next chunk, and its stores lag by kReach rows.
__global__ void __launch_bounds__(kThreads, 4)
    causal_conv_backward_kernel(CausalConv op, Input d_y, CausalConvGrads grads) {
  wait_for_earlier_kernels();
  const auto [index, column] = locate(op);
  if (column >= op.columns) {
    return;
  }
  const Chunk chunk = op.chunks[index];
  const int end = min(chunk.first_row + kChunkRows, chunk.segment_end);
  const int read_end = min(end + kReach, chunk.segment_end);
  const Taps taps(op.weight, column);
  Window window = rows_before(op, chunk, column);
  Window d_sums;
  Floats<kConvWidth> d_taps[kColumns] = {};

  // Few warps fit on an SM, so each loads its next rows while it works on these.
  constexpr int kRowsInFlight = 4;
  auto next_inputs = fetch<kRowsInFlight>(op.x, chunk.first_row, read_end, column);
  auto next_d_outputs = fetch<kRowsInFlight>(d_y, chunk.first_row, read_end, column);
  for (int first = chunk.first_row; first < end + kReach; first += kRowsInFlight) {
    const auto inputs = next_inputs;
    const auto d_outputs = next_d_outputs;
    next_inputs = fetch<kRowsInFlight>(op.x, first + kRowsInFlight, read_end, column);
    next_d_outputs = fetch<kRowsInFlight>(d_y, first + kRowsInFlight, read_end, column);
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      window.push(inputs[i].unpack());
      const Values sum = taps.apply(window);
      Values d_sum = d_outputs[i].unpack();
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        d_sum[c] *= silu_derivative(sum[c]);
        const float own = first + i < end ? d_sum[c] : 0.0F;
#pragma unroll
        for (int tap = 0; tap < kConvWidth; ++tap) {
          d_taps[c][tap] += own * window.rows[tap][c];
        }
      }
      d_sums.push(d_sum);

      const int row = first + i - kReach;
      const Values d_x = taps.apply</*kReversed=*/true>(d_sums);
      if (row >= chunk.first_row && row < end) {
        store(grads.x.row(row) + column, d_x);
      } else if (i < kReach && row < chunk.segment_begin && op.history_rows != nullptr) {
        store(grads.history.row(chunk.segment * kReach + i) + column, d_x);
      }
    }
  }
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    store(grads.weight + (int64_t{index} * op.columns + column + c) * kConvWidth, d_taps[c]);
  }
}

Grid grid_for(const CausalConv& op) {
  return {dim3(op.chunk_count * blocks_for(op.columns, kThreads * kColumns)), kThreads};
}

}  // namespace

void causal_conv_forward(const CausalConv& op, Output y, cudaStream_t stream) {
  launch_early(causal_conv_forward_kernel, grid_for(op), stream, op, y);
}

void causal_conv_backward(const CausalConv& op, Input d_y, const CausalConvGrads& grads,
                          cudaStream_t stream) {
  launch_early(causal_conv_backward_kernel, grid_for(op), stream, op, d_y, grads);
}

}  // namespace inphase::kernels
