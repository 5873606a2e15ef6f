#pragma once

#include "kernels/wide_attention.h"
#include "ops/numerics.h"
#include "ops/segments.h"

namespace inphase::ops::cuda {

/// Attention over packed segments, with the state for its backward pass. Queries align with
/// the end of their segment's keys. Tensors are [rows, heads, width]. Our kernels run on Hopper,
/// and for every forward pass in exact mode; ATen's flash attention does the rest, and sliding
/// windows.
class SoftmaxAttention {
 public:
  struct Gradients {
    Tensor q;
    Tensor k;
    Tensor v;
  };

  SoftmaxAttention() = default;

  /// Runs the forward pass. A `window` of 0 is none. Without the mask, heads must have the width 64
  /// or 128, and a segment's output repeats bit for bit under any numerics.
  SoftmaxAttention(Tensor q, Tensor k, Tensor v, Segments queries, Segments keys, Numerics numerics,
                   int64_t window = 0,
                   kernels::AttentionMask mask = kernels::AttentionMask::kCausal);

  /// Adds each head's sink to the softmax's denominator. The backward kernels need not know of it,
  /// since they get the probabilities from the log-sum-exps.
  void add_sinks(const Tensor& sinks);
  Tensor sink_gradients(const Tensor& sinks, const Tensor& d_output) const;

  const Tensor& output() const { return output_; }
  Gradients backward(const Tensor& d_output) const;

 private:
  bool is_causal() const { return mask_ == kernels::AttentionMask::kCausal; }
  bool needs_exact_kernel() const { return numerics_ == Numerics::kExact && is_causal(); }
  bool has_odd_groups() const { return q_.size(1) / k_.size(1) % 2 != 0; }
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
  kernels::AttentionMask mask_ = kernels::AttentionMask::kCausal;

  // With a window that hides any key, how far it reaches on either side of a query:
  std::optional<int64_t> window_left_;
  std::optional<int64_t> window_right_;

  Tensor output_;
  Tensor log_sums_;

  // For our kernels:
  Tensor query_chunks_;
  int64_t pairs_ = 0;
};

}  // namespace inphase::ops::cuda
