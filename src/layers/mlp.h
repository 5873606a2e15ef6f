#pragma once

#include "layers/block.h"
#include "layers/linear.h"
#include "ops/swiglu.h"

namespace inphase {

/// The gated feed-forward network.
class Mlp : public Branch {
 public:
  Mlp(const LayerContext& context, const std::string& name, int64_t width, bool bias,
      ops::Glu glu = {})
      : glu_(glu),
        width_(context.share_of(width, "columns of its feed-forward network")),
        gate_up_(Linear::into_branch(
            context,
            {{name + ".gate_proj", width, Split::of_rows(context.mesh.tp, {width})},
             {name + ".up_proj", width, Split::of_rows(context.mesh.tp, {width})}},
            {.bias = bias})),
        down_(Linear::out_of_branch(context, name + ".down_proj", width, bias)) {}

  Tensor forward(BranchEnds& ends, const ops::Batch& batch, const Cache* /*cache*/) const override {
    if (!glu_.is_swiglu()) {
      return scaled(ends.normed(), {}, ends.residual());
    }
    return batch.is_decode_step() ? ends.leave(down_, ends.enter_gated(gate_up_))
                                  : gate_up_.forward_gated_into(
                                        down_, ends.normed(), ends.residual(), ends.only_records());
  }

  /// With each row of the result times its float32 factor, if those are defined.
  Tensor scaled(const Tensor& x, const Tensor& factors, const Tensor& residual) const {
    if (!factors.defined() && glu_.is_swiglu()) {
      return gate_up_.forward_gated_into(down_, x, residual, /*only_records=*/false);
    }
    return down_.forward(ops::scaled_glu(gate_up_.forward(x), factors, glu_), residual);
  }

  /// For a decode step of a SwiGLU network: its result, and what is left of a gate whose first
  /// column's sigmoid weighs that. Training weighs before it rounds to FP8, so then this does too.
  std::pair<Tensor, Tensor> step_with_gate(const Tensor& x, const Tensor& gate) const {
    if (!gate.defined() || !down_.rounds_activations()) {
      return {scaled(x, {}, {}), gate};
    }
    const Tensor inner = gate_up_.forward_gated(x);
    return {down_.is_skinny(inner) ? down_.forward_skinny(inner, {.gate_of_x = gate})
                                   : down_.forward(inner * gate.narrow(1, 0, 1).sigmoid()),
            {}};
  }

  bool has_decode_kernels() const override { return true; }
  BranchCosts costs() const override { return {.kept_values = 3 * width_}; }

 private:
  ops::Glu glu_;
  int64_t width_;
  Linear gate_up_;
  Linear down_;
};

}  // namespace inphase
