#pragma once

#include "layers/lora.h"
#include "ops/quantised_experts.h"

namespace inphase {

/// The adapters of one linear layer of every routed expert. Each factor is stacked like the
/// experts' weights, and held by the same ranks.
class ExpertLora {
 public:
  /// Returns nullopt if `base` is no LoRA target.
  static std::optional<ExpertLora> declare(const LayerContext& context, const ParameterSpec& base);

  /// Runs the first GEMM, by A, and returns the factors of the second.
  ops::LowRank reduce(const ops::TokenCopies& copies, const ops::CopyRows& x) const;

  /// Accumulates the gradients of A and B, and adds the adapters' part to `d_x`, which has a row
  /// for each copy. `low` is from `reduce`.
  void backward(const ops::TokenCopies& copies, const ops::CopyRows& x, const Tensor& low,
                const ops::CopyRows& d_out, const Tensor& d_x) const;

 private:
  ExpertLora(Parameter& down, Parameter& up, const LayerContext& context);

  int64_t padded_rank() const { return up_->spec().shape.back(); }

  /// Each expert's A, with rows of zeros up to B's padded rank.
  Tensor padded_down() const;
  Tensor scaled(const Tensor& low) const { return scale_ == 1 ? low : low * scale_; }

  Parameter* down_;  // [experts * rank, in]
  Parameter* up_;    // [experts * out, padded rank]
  int64_t rank_;
  double scale_;
  ops::Numerics numerics_;
};

}  // namespace inphase
