#pragma once

#include "ops/packed.h"

// A linear layer's GEMMs with quantised operands. Gradients use the straight-through estimator.
namespace inphase::ops {

struct Quantisation {
  enum class Format {
    kNone,
    kInt4,   // weight-only
    kFp8,    // 128x128 blocks for weights; 1x128 for activations and gradients
    kMxFp8,  // blocks of 32 for all operands
  };

  Format format = Format::kNone;
  int64_t int4_group = 0;

  /// Fake quantisation: operands are rounded, but multiplied in the model's dtype. Only kFp8 has a
  /// native path.
  bool emulated = true;

  bool rounds_activations() const { return format == Format::kFp8 || format == Format::kMxFp8; }
  bool emulates_activations() const { return emulated && rounds_activations(); }

  /// Fake-quantises an activation or a gradient, for a GEMM that reduces over `dim`.
  Tensor round_activation(const Tensor& x, int64_t dim) const;
};

/// Whether FP8 needs no emulation for a model with these options.
bool has_fp8_cores(at::TensorOptions options);

/// A quantised GEMM operand. `scales` is defined only for native FP8.
struct Rounded {
  Tensor values;
  Tensor scales;
};

struct QuantisedWeight {
  Quantisation quantisation;
  Tensor exact;
  Rounded rounded;  // for the forward GEMM

  /// A frozen weight may have this in place of both. For native FP8, `rounded` then shares it.
  PackedMatrix packed;

  /// Requantises `exact` into `rounded`, whose addresses are stable after the first call.
  void refresh();

  /// `exact`, or else the packed values.
  Tensor widened() const { return packed.defined() ? packed.unpack() : exact; }

  /// The weight for the emulated input-gradient GEMM.
  Tensor for_backward() const;
};

struct Projection {
  Tensor out;
  Rounded input;  // x as saved for the weight's gradient, with `keep_input`
};

Projection project(const Tensor& x, const QuantisedWeight& weight, const Tensor& residual,
                   Numerics numerics, bool keep_input);

/// Returns the gradient for x, and adds the weight's to `grad` if that is defined.
Tensor project_back(const Tensor& d_out, const QuantisedWeight& weight, const Rounded& input,
                    const Tensor& grad);

namespace cuda {
bool has_fp8_cores();
void refresh(QuantisedWeight& weight);
Projection project(const Tensor& x, const QuantisedWeight& weight, const Tensor& residual,
                   bool keep_input);
Tensor project_back(const Tensor& d_out, const QuantisedWeight& weight, const Rounded& input,
                    const Tensor& grad);
}  // namespace cuda

}  // namespace inphase::ops
