#pragma once

#include "kernels/conv.h"
#include "kernels/delta_gates.h"
#include "kernels/norm.h"
#include "ops/delta_net.h"

namespace inphase::ops::cuda {

/// The kernels before and after the delta rule, which all read one projection. Each backward step
/// fills its own columns of `d_projected`, and returns the gradients of its weights.
class DeltaNetSteps {
 public:
  DeltaNetSteps(const Tensor& projected, DeltaNetWeights weights, const DeltaNetShape& shape,
                const Batch& batch);

  Tensor convolve(const Tensor& history) const;
  /// Adds the history's gradient to `d_history`.
  Tensor convolve_back(const Tensor& history, const Tensor& d_qkv, const Tensor& d_projected,
                       const Tensor& d_history) const;

  /// Returns g and beta.
  std::pair<Tensor, Tensor> gates() const;
  /// Returns [2, heads]: the gradients of a_log and dt_bias.
  Tensor gates_back(const Tensor& d_g, const Tensor& d_beta, const Tensor& d_projected) const;

  Tensor normalise(const Tensor& mixed) const;
  Tensor normalise_back(const Tensor& mixed, const Tensor& d_result, const Tensor& d_mixed,
                        const Tensor& d_projected) const;

  const Tensor& projected() const { return projected_; }

  // Uninitialised buffers with as many rows as the projection.
  Tensor activations(int64_t columns) const;
  Tensor per_head() const;

 private:
  Tensor floats(at::IntArrayRef shape) const;
  Tensor z_columns(const Tensor& all) const {
    return all.narrow(1, shape_.conv_columns(), shape_.value_columns());
  }
  Tensor gate_columns(const Tensor& all) const { return all.slice(1, shape_.first_gate_column()); }

  kernels::CausalConv describe_conv(const Tensor& history) const;
  kernels::DeltaGates describe_gates() const;
  kernels::GatedNorm describe_norm(const Tensor& mixed) const;

  Tensor projected_;
  DeltaNetWeights weights_;
  DeltaNetShape shape_;
  int64_t rows_;
  Tensor chunks_;
  RowMap history_rows_;
};

}  // namespace inphase::ops::cuda
