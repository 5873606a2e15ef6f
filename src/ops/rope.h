#pragma once

#include "core/types.h"

namespace inphase::ops {

/// RoPE at some positions, for tensors [rows, width] or [rows, heads, width].
class RopeRotation {
 public:
  /// `frequencies` is float32 [pairs].
  RopeRotation(const Tensor& positions, const Tensor& frequencies, float magnitude);

  RopeRotation reversed() const;

  /// Interleaved RoPE over the last columns of each head.
  Tensor of_last_pairs(const Tensor& x) const;

  /// Rotate-half RoPE over the first columns of each head.
  Tensor of_first_halves(const Tensor& x) const;

 private:
  Tensor factors_for(const Tensor& x) const {
    return x.dim() == 3 ? factors_.unsqueeze(1) : factors_;
  }

  Tensor factors_;  // complex [rows, pairs]
};

}  // namespace inphase::ops
