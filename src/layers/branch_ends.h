#pragma once

#include "layers/linear.h"
#include "layers/norm.h"

namespace inphase {

/// Carries a half-done RMSNorm from one block of a decode step to the next.
struct NormRelay {
  ops::SplitNorm begun;           // of the residual stream as it stands, if any block has begun it
  const RmsNorm* next = nullptr;  // the following block's
};

/// Where a branch meets the residual stream: its normed input, and the sum that it leaves. A branch
/// that enters and leaves through these methods needs no norm kernel in a small decode step.
class BranchEnds {
 public:
  /// For a branch whose result is added to nothing.
  explicit BranchEnds(Tensor normed) : ends_{std::move(normed), {}} {}

  /// `relay` may be null.
  BranchEnds(const RmsNorm& norm, const Tensor& hidden, NormRelay* relay);

  const Tensor& normed();

  /// May be undefined.
  const Tensor& residual() const { return ends_.residual; }

  /// The layer's result for the normed input, or the SwiGLU of that.
  Tensor enter(const Linear& layer);
  Tensor enter_gated(const Linear& layer);

  /// The layer's result for x, plus the residual.
  Tensor leave(const Linear& layer, const Tensor& x);

  /// From now on only a backward pass needs the branch's result, so `leave` may skip its GEMM.
  void record_only() { only_records_ = true; }
  bool only_records() const { return only_records_; }

  /// For the kernel that writes the branch's result: the norm to begin on it, or null.
  ops::SplitNorm* next_norm();

 private:
  bool finishes_norm(const Linear& layer) const;

  const RmsNorm* norm_ = nullptr;
  NormRelay* relay_ = nullptr;
  ops::SplitNorm begun_;
  ops::NormResult ends_;
  bool only_records_ = false;
};

}  // namespace inphase
