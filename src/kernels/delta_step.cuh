#pragma once

#include "kernels/conv.h"
#include "kernels/delta_layer.cuh"
#include "kernels/delta_step.h"

namespace inphase::kernels {

/// What the conv needs in one column, besides the token's own input.
struct ConvColumn {
  int column;
  Floats<kConvWidth> taps;
  Bf16 history[kConvWidth - 1];
};

/// The token and value head of a decode step's block. Methods that read the projection must be
/// called after `wait_for_earlier_kernels`.
struct StepToken {
  /// The block takes `width` adjacent rows, and this token is at offset `ahead` among them.
  __device__ explicit StepToken(const DeltaStep& step, int width = 1, int ahead = 0)
      : op(step),
        row(blockIdx.x / op.value_heads * width + ahead),
        head(blockIdx.x % op.value_heads),
        position(op.positions[row]),
        slot(op.slots[row]),
        cache_index(int64_t{slot} * op.value_heads + head),
        a_log(op.a_log[head]),
        dt_bias(op.dt_bias[head]) {}

  // Where the head's parts begin, in the projection and in the conv's window.
  __device__ int query_start() const { return head / (op.value_heads / op.key_heads) * kHeadWidth; }
  __device__ int key_start() const { return key_columns() + query_start(); }
  __device__ int value_start() const { return 2 * key_columns() + head * kHeadWidth; }

  /// The row of the window for the token `back` places earlier.
  __device__ Bf16* window(int back) const {
    const int index = static_cast<unsigned>(position + kConvWidth - back) % kConvWidth;
    return op.windows + (int64_t{slot} * kConvWidth + index) * conv_columns();
  }

  __device__ float* state() const { return op.states + cache_index * kHeadWidth * kHeadWidth; }

  /// A block computes with no load in flight. So it starts a later block's state on its way to L2.
  __device__ void prefetch_later_state([[maybe_unused]] int width = 1) const {
#if __CUDA_ARCH__ >= 900
    constexpr int kLead = 132;  // an H100's SMs, each of which runs two blocks
    constexpr int kValues = kHeadWidth * kHeadWidth;
    const int later = blockIdx.x + kLead;
    const int later_row = later / op.value_heads * width;
    if (threadIdx.x == 0 && later < gridDim.x && op.positions[later_row] >= 0) {
      const int64_t index = int64_t{op.slots[later_row]} * op.value_heads + later % op.value_heads;
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(op.states + index * kValues),
                   "n"(kValues * sizeof(float)));
    }
#endif
  }

  /// Does not read the projection.
  __device__ ConvColumn prepare_conv(int column) const {
    ConvColumn conv = {column, load<kConvWidth>(op.conv + int64_t{column} * kConvWidth)};
#pragma unroll
    for (int tap = 0; tap < kConvWidth - 1; ++tap) {
      conv.history[tap] = window(kConvWidth - 1 - tap)[column];
    }
    return conv;
  }

  __device__ Bf16 input(const ConvColumn& conv) const {
    return op.projected.row(row)[conv.column];
  }

  /// The conv's output. Blocks that share a key head write the same value to the window, in the one
  /// row that none of them reads.
  __device__ float convolve(const ConvColumn& conv, Bf16 input) const {
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < kConvWidth - 1; ++tap) {
      sum = fmaf(conv.taps[tap], conv.history[tap], sum);
    }
    sum = fmaf(conv.taps[kConvWidth - 1], input, sum);
    window(0)[conv.column] = input;
    return Bf16{silu(sum)};  // rounded, as the trainer's conv kernel stores it
  }

  __device__ const Bf16* z() const {
    return op.projected.row(row) + conv_columns() + head * kHeadWidth;
  }
  __device__ const Bf16* b() const {
    return b_and_a() + head;
  }
  __device__ const Bf16* a() const {
    return b_and_a() + op.value_heads + head;
  }
  __device__ float beta() const {
    return sigmoid(*b());
  }
  __device__ float g() const {
    return log_decay_step(*a(), a_log, dt_bias);
  }

  const DeltaStep& op;
  int row;
  int head;
  int position;
  int slot;
  int64_t cache_index;
  float a_log;
  float dt_bias;

 private:
  __device__ int key_columns() const {
    return op.key_heads * kHeadWidth;
  }
  __device__ int conv_columns() const {
    return 2 * key_columns() + op.value_heads * kHeadWidth;
  }
  __device__ const Bf16* b_and_a() const {
    return op.projected.row(row) + conv_columns() + op.value_heads * kHeadWidth;
  }
};

}  // namespace inphase::kernels
