#pragma once

#include "kernels/conv.h"
#include "kernels/delta_layer.cuh"
#include "kernels/delta_step.h"

namespace inphase::kernels {

/// The token and the value head of a decode step's block. Its members may be read before earlier
/// kernels have finished, but its functions read the projection.
struct StepToken {
  __device__ explicit StepToken(const DeltaStep& step)
      : op(step),
        row(blockIdx.x / op.value_heads),
        head(blockIdx.x % op.value_heads),
        position(op.positions[row]),
        slot(op.slots[row]),
        cache_index(int64_t{slot} * op.value_heads + head) {}

  __device__ float query(int column) const { return convolve(key_head_start() + column); }
  __device__ float key(int column) const {
    return convolve(key_columns() + key_head_start() + column);
  }
  __device__ float value(int column) const {
    return convolve(2 * key_columns() + head * kHeadWidth + column);
  }

  __device__ const Bf16* z() const {
    return op.projected.row(row) + conv_columns() + head * kHeadWidth;
  }
  __device__ float beta() const { return sigmoid(b_and_a()[head]); }
  __device__ float g() const {
    return log_decay_step(b_and_a()[op.value_heads + head], op.a_log[head], op.dt_bias[head]);
  }

  const DeltaStep& op;
  int row;
  int head;
  int position;
  int slot;
  int64_t cache_index;

 private:
  __device__ int key_columns() const { return op.key_heads * kHeadWidth; }
  __device__ int conv_columns() const { return 2 * key_columns() + op.value_heads * kHeadWidth; }
  __device__ int key_head_start() const {
    return head / (op.value_heads / op.key_heads) * kHeadWidth;
  }
  __device__ const Bf16* b_and_a() const {
    return op.projected.row(row) + conv_columns() + op.value_heads * kHeadWidth;
  }

  /// The conv's output in one column. Blocks that share a key head write the same value to the
  /// window, in the one row that none of them reads.
  __device__ float convolve(int column) const {
    const int columns = conv_columns();
    Bf16* window = op.windows + int64_t{slot} * kConvWidth * columns + column;
    const auto at = [&](int offset) -> Bf16& {
      const int index = (position + offset) % kConvWidth * columns;
      return window[index];
    };
    const Floats<kConvWidth> taps = load<kConvWidth>(op.conv + int64_t{column} * kConvWidth);
    const Bf16 input = op.projected.row(row)[column];
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < kConvWidth - 1; ++tap) {
      sum = fmaf(taps[tap], at(1 + tap), sum);
    }
    sum = fmaf(taps[kConvWidth - 1], input, sum);
    at(0) = input;
    return Bf16{silu(sum)};  // rounded, as the trainer's conv kernel stores it
  }
};

}  // namespace inphase::kernels
