#pragma once

#include "kernels/common.cuh"

// Gated DeltaNet's element-wise maths, shared by the packed kernels and the decode steps. Exact
// mode needs the same bits from both, so the headers that they share spell out every FMA
// contraction.
namespace inphase::kernels {

inline constexpr int kHeadWidth = 128;
inline constexpr int kHeadLanes = kHeadWidth / 8;

/// g, the logarithm of a token's decay.
__device__ inline float log_decay_step(float a, float a_log, float dt_bias) {
  return __fmul_rn(-expf(a_log), softplus(a + dt_bias));
}

/// The factor that z puts on the normed output: SiLU, or in Qwen4 a sigmoid.
__device__ inline float output_gate(float z, bool is_sigmoid) {
  return (is_sigmoid ? 1.0F : z) * sigmoid(z);
}
__device__ inline float output_gate_derivative(float z, bool is_sigmoid) {
  return is_sigmoid ? sigmoid(z) * (1.0F - sigmoid(z)) : silu_derivative(z);
}

/// Run by kHeadLanes lanes, each with 8 columns of one head.
__device__ inline Floats<8> gated_norm(Floats<8> x, const Floats<8>& z, const Floats<8>& weight,
                                       float eps, bool sigmoid_gate) {
  const float scale = rsqrtf(fmaf(warp_reduce(dot(x, x), kHeadLanes), 1.0F / kHeadWidth, eps));
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    x[i] = x[i] * scale * weight[i] * output_gate(z[i], sigmoid_gate);
  }
  return x;
}

}  // namespace inphase::kernels
