#pragma once

#include "core/types.h"

namespace inphase::ops {

/// RoPE at some positions, for tensors [rows, width] or [rows, heads, width].
class RopeRotation {
 public:
  /// `frequencies` is float32 [pairs].
  RopeRotation(Tensor positions, Tensor frequencies, float magnitude)
      : positions_(std::move(positions)),
        frequencies_(std::move(frequencies)),
        magnitude_(magnitude) {}

  RopeRotation reversed() const;

  /// Interleaved RoPE over the last columns of each head.
  Tensor of_last_pairs(const Tensor& x) const { return rotate(x, /*interleaved=*/true); }

  /// Rotate-half RoPE over the first columns of each head.
  Tensor of_first_halves(const Tensor& x) const { return rotate(x, /*interleaved=*/false); }

 private:
  Tensor rotate(const Tensor& x, bool interleaved) const;
  Tensor without_grad(const Tensor& x, bool interleaved) const;
  Tensor on_kernel(const Tensor& x, bool interleaved) const;

  Tensor positions_;
  Tensor frequencies_;
  float magnitude_;
  float direction_ = 1;
};

}  // namespace inphase::ops
