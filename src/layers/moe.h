#pragma once

#include "layers/experts.h"
#include "layers/mlp.h"

namespace inphase {

struct MoeOptions {
  RouterOptions router;
  int64_t width = 0;  // of each routed expert
  ops::Glu glu;
  bool expert_biases = false;
  bool stored_transposed = false;  // files hold the experts as [experts, in, out]

  int64_t shared_width = 0;   // of an expert that every token takes; 0 for none
  bool gated_shared = false;  // Qwen's, which has another name too
};

/// A mixture of experts (MoE), in the place of a feed-forward network.
class Moe : public Branch {
 public:
  Moe(const LayerContext& context, const std::string& name, int64_t layer,
      const MoeOptions& options);

  Tensor forward(BranchEnds& ends, const ops::Batch& batch, const Cache* cache) const override;
  bool has_decode_kernels() const override { return experts_.has_kernels(); }
  BranchCosts costs() const override { return costs_; }

  const Router& router() const { return router_; }

  /// Takes part in a forward pass of the other ranks of EP, with no rows of its own.
  void serve_other_ranks() const;

 private:
  Tensor shared_factors(const Tensor& x) const;

  at::TensorOptions options_;
  int64_t hidden_width_;
  int64_t experts_per_token_;
  Router router_;
  Experts experts_;
  std::optional<Mlp> shared_;
  std::optional<Linear> shared_gate_;
  BranchCosts costs_;
};

}  // namespace inphase
