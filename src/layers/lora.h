#pragma once

#include <optional>

#include "layers/context.h"

namespace inphase {

/// LoRA's ranks are zero-padded to this multiple, so that the kernels accept any rank.
inline constexpr int64_t kLoraRankMultiple = 8;

/// The adapters of a fused linear layer, as two GEMMs however many there are. Their A matrices
/// are stacked, and each B lies in the rows of its output and the columns of its A.
class Lora {
 public:
  /// Returns nullopt if no section of `base` is a LoRA target.
  static std::optional<Lora> declare(const LayerContext& context, const ParameterSpec& base);

  /// The scaled down-projection of x by A, which is the input of the second GEMM.
  Tensor reduce(const Tensor& x) const;

  /// `base_output` plus the adapters' part.
  Tensor expand(const Tensor& low, const Tensor& base_output) const;

  /// The weight of the second GEMM, for a kernel that runs it with the base layer's.
  const Tensor& up() const { return up_->value(); }

  Unit parameters() const { return {down_, up_}; }

  /// Accumulates the gradients of A and B. Returns `d_x`, the base layer's gradient for x, plus the
  /// adapters' part.
  Tensor backward(const Tensor& x, const Tensor& low, const Tensor& d_out, const Tensor& d_x) const;

  // For a layer that uses its weight in pieces, and so needs the adapters added into it.
  Tensor merged_with(const Tensor& base) const;
  void backward_from_merged(const Tensor& d_merged) const;

 private:
  Lora(Parameter& down, Parameter& up, double scale, ops::Numerics numerics)
      : down_(&down), up_(&up), scale_(scale), numerics_(numerics) {}

  Tensor scaled(const Tensor& low) const { return scale_ == 1 ? low : low * scale_; }

  Parameter* down_;
  Parameter* up_;
  double scale_;
  ops::Numerics numerics_;
};

}  // namespace inphase
