#pragma once

#include "kernels/types.h"

namespace inphase::kernels {

inline constexpr int kSinkhornSide = 4;
inline constexpr int kMostSinkhornRounds = 32;

/// As `ops::sinkhorn`, for dense float32 matrices of 4x4.
struct Sinkhorn {
  const float* logits;
  int64_t count;
  int rounds;
  float eps;
};

void sinkhorn_forward(const Sinkhorn& op, float* matrices, cudaStream_t stream);
void sinkhorn_backward(const Sinkhorn& op, const float* d_matrices, float* d_logits,
                       cudaStream_t stream);

}  // namespace inphase::kernels
