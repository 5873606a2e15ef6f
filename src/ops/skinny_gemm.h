#pragma once

#include "ops/norm.h"
#include "ops/quantised.h"

// The kernels of small decode steps on Hopper: GEMMs of a few rows, and a layer of experts made of
// them. None records a gradient.
namespace inphase::ops::cuda {

/// Whether x [rows, in] times a weight [out, in] can run as a skinny GEMM.
bool is_skinny(const Tensor& x, const Tensor& weight);
bool is_skinny(const Tensor& x, const PackedMatrix& weight);

struct SkinnyOptions {
  Tensor residual;      // is added to the result
  bool swiglu = false;  // of the result, whose width must be a multiple of 16
  bool wide = false;    // the result is float32

  Tensor gate_of_x;  // only for FP8; the sigmoid of its first column weighs x before the rounding

  const SplitNorm* finished_norm = nullptr;  // x is its `weighted`
  SplitNorm* begun_norm = nullptr;           // of the result; not with `swiglu` or `wide`

  // LoRA's second GEMM, adapter_x * adapter_weight', is added too. Not to FP8.
  Tensor adapter_x;
  Tensor adapter_weight;

  Numerics numerics = Numerics::kFast;  // exact only without FP8 and an adapter
};

/// The weight is in bfloat16, or in FP8 with its scales; then x is rounded as in training.
Tensor skinny_gemm(const Tensor& x, const Rounded& weight, const SkinnyOptions& options);

/// Not with exact numerics. If the weight has plain rows too, then without `swiglu` or
/// `begun_norm`.
Tensor skinny_gemm(const Tensor& x, const PackedMatrix& weight, const SkinnyOptions& options);

/// Each [rows, experts per token]. A row's experts differ from each other.
struct TopK {
  Tensor choices;  // int64
  Tensor weights;  // float32
};

bool has_top_k_kernel(const Tensor& logits, int64_t per_token, Numerics numerics);

/// The likeliest experts under a softmax of the float32 logits [rows, experts], which with
/// `normalise` is over the chosen ones alone. Ties go to the lower number. With a `selection_bias`,
/// the scores are sigmoids instead, to which that is added for the choice.
TopK route_top_k(const Tensor& logits, int64_t per_token, bool normalise, double scale,
                 const Tensor& selection_bias = {});

/// A layer's routed SwiGLU networks, on a few rows. Nothing is sorted or gathered.
class SkinnyExperts {
 public:
  /// Each [experts * out, in], in bfloat16 or packed. Packed ones may ask for activations in FP8,
  /// which are then rounded as in training.
  struct Weights {
    QuantisedWeight gate_up;
    QuantisedWeight down;
    int64_t experts;
  };

  static bool takes(const Tensor& x, Numerics numerics);

  /// Runs the first GEMM. The second fetches its weights during whatever is launched in between.
  SkinnyExperts(const Tensor& x, TopK routes, Weights weights);

  /// The weighted sum of each row's experts, plus the residual and the shared expert's result. The
  /// sigmoid of `shared_gate`'s first column weighs that. Any of the three may be undefined.
  Tensor finish(const Tensor& residual, const Tensor& shared, const Tensor& shared_gate,
                SplitNorm* begun_norm) const;

 private:
  Tensor project(const Tensor& x, const QuantisedWeight& weight, bool is_first) const;
  bool rounds_activations() const { return weights_.down.quantisation.rounds_activations(); }

  TopK routes_;
  Weights weights_;
  Tensor inner_;
};

}  // namespace inphase::ops::cuda
