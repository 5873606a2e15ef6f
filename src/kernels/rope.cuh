#pragma once

#include "kernels/common.cuh"
#include "kernels/rope.h"

// A thread takes 8 columns of one head, so the two columns of a pair meet by a shuffle. All lanes
// of a warp must make each call.
namespace inphase::kernels {

/// Accurate for angles in the millions, where the fast intrinsic alone is not.
__device__ inline void sine_and_cosine(float angle, float* sine, float* cosine) {
  constexpr float kTurnHigh = 6.2831854820251465F;
  constexpr float kTurnLow = -1.7484555314695172e-7F;
  const float turns = rintf(angle * (1.0F / kTurnHigh));
  __sincosf(fmaf(turns, -kTurnLow, fmaf(turns, -kTurnHigh, angle)), sine, cosine);
}

__device__ inline Floats<8> load_frequencies(const Rope& op, int column) {
  return load(op.frequencies + (column & (op.pairs - 1)));
}

__device__ inline int load_shift(const Rope& op, int64_t row) {
  return op.shifts != nullptr ? op.shifts[row] : 0;
}

__device__ inline Floats<8> angles_at(int position, Floats<8> frequencies) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    frequencies[i] = __fmul_rn(static_cast<float>(position), frequencies[i]);
  }
  return frequencies;
}

__device__ inline Floats<8> load_angles(const Rope& op, int64_t row, int column) {
  Floats<8> angles = load_frequencies(op, column);
  if (op.axes == nullptr) {
    return angles_at(op.positions[row] + load_shift(op, row), angles);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int pair = (column & (op.pairs - 1)) + i;
    angles[i] = __fmul_rn(static_cast<float>(op.axes[3 * row + pair % 3]), angles[i]);
  }
  return angles;
}

/// `direction` is -1 for the backward pass.
__device__ inline Floats<8> rotate(const Rope& op, Floats<8> x, int column, const Floats<8>& angles,
                                   float direction = 1) {
  Floats<8> partner;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    partner[i] = __shfl_xor_sync(kAllLanes, x[i], op.pairs / 8);
  }
  if (column >= 2 * op.pairs) {
    return x;
  }
  const float sign = column < op.pairs ? -direction : direction;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    float sine;
    float cosine;
    sine_and_cosine(angles[i], &sine, &cosine);
    x[i] = op.magnitude * (x[i] * cosine + sign * partner[i] * sine);
  }
  return x;
}

/// From the queries' or the keys' norm, which may be null.
__device__ inline Floats<8> load_gain(const Rope& op, const float* norm, int column) {
  Floats<8> gain = norm != nullptr ? load(norm + column) : Floats<8>{};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    gain[i] += op.weight_offset;
  }
  return gain;
}

__device__ inline float head_mean(const Rope& op, float x) {
  return warp_reduce(x, op.heads.width / 8) * __fdividef(1.0F, op.heads.width);  // a power of two
}

/// Leaves x as it is in a layer without norms.
__device__ inline Floats<8> normalize_head(const Rope& op, Floats<8> x, const Floats<8>& gain) {
  if (op.query_norm != nullptr) {
    const float scale = rsqrtf(head_mean(op, dot(x, x)) + op.eps);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      x[i] = x[i] * scale * gain[i];
    }
  }
  return x;
}

}  // namespace inphase::kernels
