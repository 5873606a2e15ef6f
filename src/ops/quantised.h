#pragma once

#include "core/types.h"
#include "ops/numerics.h"

// A linear layer's GEMMs with rounded factors. Gradients pass straight through the rounding.
namespace inphase::ops {

struct Quantisation {
  enum class Format {
    kNone,
    kInt4,   // weights alone
    kFp8,    // weights in 128x128 blocks; activations and gradients in runs of 128
    kMxFp8,  // all in runs of 32
  };

  Format format = Format::kNone;
  int64_t int4_group = 0;

  /// Rounds the factors alike, but multiplies them in the model's dtype. Only kFp8 can do without.
  bool emulated = true;

  bool emulates_activations() const {
    return emulated && (format == Format::kFp8 || format == Format::kMxFp8);
  }

  /// An activation or a gradient, for a GEMM that sums over `dim`.
  Tensor round_activation(const Tensor& x, int64_t dim) const;
};

/// Whether FP8 needs no emulation for a model with these options.
bool has_fp8_cores(at::TensorOptions options);

/// A matrix as a GEMM takes it. Only the values that FP8 tensor cores read have scales.
struct Rounded {
  Tensor values;
  Tensor scales;
};

struct QuantisedWeight {
  Quantisation quantisation;
  Tensor exact;
  Rounded rounded;  // for the forward GEMM

  /// Makes `rounded` follow `exact`. Once it has memory, it keeps its addresses.
  void refresh();

  /// What an emulated GEMM of the gradient takes.
  Tensor for_backward() const;
};

struct Projection {
  Tensor out;
  Rounded input;  // what the weight's gradient needs of x, if that was asked for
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
