#pragma once

#include "kernels/types.h"

// A weight's gradient is left as `parts` partial sums [parts, width], which the caller adds up.
// Unlike atomic additions, that gives the same bits every time.
namespace inphase::kernels {

struct RmsNorm {
  Input x;
  const float* weight;
  int64_t rows;
  int width;  // a multiple of 8, at most 8192
  float eps;
  float weight_offset;
  int groups;  // a row has this many runs of `width` columns, each normalised alone
};

void rms_norm_forward(const RmsNorm& op, Output y, cudaStream_t stream);

/// `d_residual`, unless it is null, is added to d_x.
void rms_norm_backward(const RmsNorm& op, Input d_y, Input d_residual, Output d_x, float* d_weight,
                       int parts, cudaStream_t stream);

/// y = RMSNorm(x) * weight * SiLU(z), for each head of width 128.
struct GatedNorm {
  Input x;
  Input z;
  const float* weight;
  int64_t rows;
  int heads;
  float eps;
  bool sigmoid_gate;  // in the place of SiLU
};

void gated_norm_forward(const GatedNorm& op, Output y, cudaStream_t stream);
void gated_norm_backward(const GatedNorm& op, Input d_y, Output d_x, Output d_z, float* d_weight,
                         int parts, cudaStream_t stream);

}  // namespace inphase::kernels
