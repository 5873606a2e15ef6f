#pragma once

#include "kernels/wide_attention.h"
#include "ops/numerics.h"
#include "ops/segments.h"

namespace inphase::ops::cuda {

/// Causal attention over packed segments, with the state for its backward pass. Queries align with
/// the end of their segment's keys. Tensors are [rows, heads, width]. Our kernels run on Hopper,
/// and for every forward pass in exact mode; ATen's flash attention does the rest.
class CausalAttention {
 public:
  struct Gradients {
    Tensor q;
    Tensor k;
    Tensor v;
  };

  CausalAttention() = default;

  /// Runs the forward pass.
  CausalAttention(Tensor q, Tensor k, Tensor v, Segments queries, Segments keys, Numerics numerics);

  const Tensor& output() const { return output_; }
  Gradients backward(const Tensor& d_output) const;

 private:
  bool is_wide() const;
  bool is_narrow() const;
  kernels::PackedAttention describe() const;
  Gradients flash_backward(const Tensor& d_output) const;
  Gradients wide_backward(const Tensor& d_output) const;
  Gradients narrow_backward(const Tensor& d_output) const;

  Tensor q_;
  Tensor k_;
  Tensor v_;
  Segments queries_;
  Segments keys_;
  Numerics numerics_ = Numerics::kFast;
  Tensor output_;
  Tensor log_sums_;

  // For our kernels:
  Tensor query_chunks_;
  int64_t pairs_ = 0;
};

}  // namespace inphase::ops::cuda
