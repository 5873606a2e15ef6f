#pragma once

#include "core/types.h"

namespace inphase::ops {

struct NormOptions {
  float eps = 1e-6F;
  float weight_offset = 0.0F;  // the result is scaled by weight + weight_offset
  int32_t groups = 1;          // a row is this many equal runs of columns, each normalised alone
};

struct NormResult {
  Tensor normed;
  /// The input again. A residual connection that uses this one has its gradient added inside the
  /// norm's backward kernel.
  Tensor residual;
};

/// An RMSNorm that the kernels on either side of it do between them (kernels/split_norm.h).
struct SplitNorm {
  Tensor weight;
  NormOptions options;

  // Left by the kernel that writes the norm's input:
  Tensor weighted;
  Tensor squares;
};

/// RMSNorm of x [rows, width] with a float32 weight [width].
NormResult rms_norm(const Tensor& x, const Tensor& weight, NormOptions options);

constexpr bool norm_has_kernels(int64_t width) {
  return width % 8 == 0 && width <= 8192;
}

namespace reference {
/// Normalises the last dimension, and leaves the result in at least float32.
Tensor rms_norm(const Tensor& x, const Tensor& weight, NormOptions options);
}  // namespace reference

namespace cuda {
NormResult rms_norm(const Tensor& x, const Tensor& weight, NormOptions options);
}  // namespace cuda

}  // namespace inphase::ops
