#pragma once

#include "kernels/wide_attention.h"
#include "ops/segments.h"

namespace inphase::ops::cuda {

/// Causal softmax attention over packed segments, with what its backward pass needs. A segment's
/// queries are the last of its keys' tokens. Tensors are [rows, heads, width]. Wide heads on
/// Hopper run our kernels, and everything else ATen's flash attention.
class CausalAttention {
 public:
  struct Gradients {
    Tensor q;
    Tensor k;
    Tensor v;
  };

  CausalAttention() = default;

  /// Runs the forward pass.
  CausalAttention(Tensor q, Tensor k, Tensor v, Segments queries, Segments keys);

  const Tensor& output() const { return output_; }
  Gradients backward(const Tensor& d_output) const;

 private:
  kernels::WideAttention describe() const;

  Tensor q_;
  Tensor k_;
  Tensor v_;
  Segments queries_;
  Segments keys_;
  Tensor output_;
  Tensor log_sums_;

  // For our kernels:
  Tensor query_chunks_;
  int64_t pairs_ = 0;
};

}  // namespace inphase::ops::cuda
