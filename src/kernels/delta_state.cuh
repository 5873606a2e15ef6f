#pragma once

#include "kernels/delta_layer.cuh"
#include "kernels/delta_recent.h"

namespace inphase::kernels {

inline constexpr int kStepThreads = 256;
static_assert(kStepThreads / kWarp == kPendingSteps, "a warp takes each pending write");

/// One head's stored state S, in the registers of a block of kStepThreads. Eight lanes share a row,
/// and a thread holds four pieces of four floats in each of 4 rows.
class HeldState {
 public:
  __device__ explicit HeldState(const float* stored) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        values_[i][piece] = load<4>(stored + row(i) * kHeadWidth + column(piece));
      }
    }
  }

  /// Writes S q and S k.
  __device__ void multiply(const float* q, const float* k, float* state_q, float* state_k) const {
    Floats<kRows> with_q = {};
    Floats<kRows> with_k = {};
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const Floats<4> own_q = load<4>(q + column(piece));
      const Floats<4> own_k = load<4>(k + column(piece));
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        with_q[i] += dot(values_[i][piece], own_q);
        with_k[i] += dot(values_[i][piece], own_k);
      }
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float row_q = warp_reduce(with_q[i], kRowLanes);
      const float row_k = warp_reduce(with_k[i], kRowLanes);
      if (threadIdx.x % kRowLanes == 0) {
        state_q[row(i)] = row_q;
        state_k[row(i)] = row_k;
      }
    }
  }

  /// Adds a full set of pending writes, and stores the result.
  __device__ void apply(const PendingWrites& pending, float* stored) {
    const float log_decay = pending.log_decay[kPendingSteps - 1];
    const float decay = expf(log_decay);
#pragma unroll
    for (int entry = 0; entry < kPendingSteps; ++entry) {
      const float kept = entry == 0 ? decay : 1.0F;
      const float weight = exp_fast(log_decay - pending.log_decay[entry]);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const Floats<4> key = load<4>(pending.keys[entry] + column(piece));
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          const float value = weight * pending.values[entry][row(i)];
#pragma unroll
          for (int c = 0; c < 4; ++c) {
            values_[i][piece][c] = kept * values_[i][piece][c] + value * key[c];
          }
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        store(stored + row(i) * kHeadWidth + column(piece), values_[i][piece]);
      }
    }
  }

 private:
  static constexpr int kRowLanes = 8;
  static constexpr int kPieces = 4;
  static constexpr int kRows = 4;

  __device__ static int row(int i) {
    return i * (kStepThreads / kRowLanes) + threadIdx.x / kRowLanes;
  }
  __device__ static int column(int piece) {
    return (piece * kRowLanes + threadIdx.x % kRowLanes) * 4;
  }

  Floats<4> values_[kRows][kPieces];
};

}  // namespace inphase::kernels
