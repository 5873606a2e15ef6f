#pragma once

#include "layers/expert_biases.h"
#include "layers/expert_lora.h"
#include "ops/norm.h"
#include "ops/swiglu.h"

namespace inphase {

struct ExpertShape {
  int64_t experts;
  int64_t width;
  ops::Glu glu;
  bool biases;
  bool stored_transposed;
};

/// A layer's routed feed-forward networks. Each rank of TP and EP holds some of them whole. The
/// ranks of TP all have every token, so each takes just the copies for itself and for its group of
/// EP.
class Experts {
 public:
  Experts(const LayerContext& context, const std::string& name, ExpertShape shape);

  /// This rank's part of the weighted sum of each row's experts, plus `addend` if that is defined.
  /// All ranks of EP must call it together, with or without rows.
  Tensor forward(const Tensor& x, const Routes& routes, const Tensor& addend) const;

  /// The result of an expert that every row takes, and its gate. Either may be undefined.
  using SharedExpert = std::function<std::pair<Tensor, Tensor>()>;

  /// Whether a decode step's rows can take `forward_skinny`, in which each row's experts must
  /// differ.
  bool is_skinny(const Tensor& x) const;
  Tensor forward_skinny(const Tensor& x, const Routes& routes, const Tensor& residual,
                        ops::SplitNorm* begun_norm, const SharedExpert& run_shared) const;

  bool has_kernels() const;

 private:
  /// One linear layer of every expert.
  struct Layer {
    Layer(const LayerContext& context, Parameter* declared)
        : weight(declared), lora(ExpertLora::declare(context, declared->spec())) {}

    /// Each copy's output, and the adapter's reduction of its input.
    std::pair<Tensor, Tensor> forward(const ops::TokenCopies& copies, const ops::CopyRows& x,
                                      ops::Numerics numerics) const;

    /// Adds to the weights' gradients, whose factors are never rounded. Returns each copy's for x.
    Tensor backward(const ops::TokenCopies& copies, const ops::CopyRows& x, const Tensor& low,
                    const ops::CopyRows& d_out) const;

    bool fits_skinny_gemm(const Tensor& x) const;

    Parameter* weight;
    std::optional<ExpertLora> lora;
  };

  /// `routes` count among this rank's experts.
  Tensor run_own(const Tensor& x, const Routes& routes, const Tensor& addend) const;
  Tensor run_across_ranks(const Tensor& x, const Tensor& ranks, const Routes& routes,
                          const Tensor& addend) const;

  /// Under EP, with fixed shapes and without waiting for the device. `routes` count among all.
  Tensor run_decode_step(const Tensor& x, const Routes& routes, const Tensor& addend) const;

  Tensor project_up(const ops::TokenCopies& copies, const Tensor& x) const;
  Tensor project_down(const ops::TokenCopies& copies, const Tensor& x, const Tensor& addend) const;

  const Mesh& mesh_;
  ops::Numerics numerics_;
  ops::Glu glu_;
  int64_t own_experts_;
  Layer gate_up_;
  Layer down_;
  std::optional<ExpertBiases> biases_;
};

}  // namespace inphase
