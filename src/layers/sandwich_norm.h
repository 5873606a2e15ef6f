#pragma once

#include "layers/block.h"

namespace inphase {

/// A norm before a branch, and another on its result before that joins the residual stream.
class SandwichNorm : public Connection {
 public:
  SandwichNorm(const LayerContext& context, const std::string& input_name,
               const std::string& output_name, ops::NormOptions options)
      : input_(context, input_name, options),
        output_(context, output_name, options),
        kept_values_(context.hidden_width / (context.mesh.layout.sp ? context.mesh.tp.size() : 1)) {
  }

  Tensor forward(const Tensor& hidden, const ops::Batch& /*batch*/, const Cache* /*cache*/,
                 const RunBranch& branch) const override {
    const auto [normed, residual] = input_.forward(hidden);
    return residual + output_.forward(branch(normed)).normed;
  }

  void add_costs(BranchCosts& costs) const override { costs.kept_values += kept_values_; }

 private:
  RmsNorm input_;
  RmsNorm output_;
  int64_t kept_values_;
};

}  // namespace inphase
