#include "layers/expert_biases.h"

#include "core/autograd.h"
#include "ops/gemm.h"

namespace inphase {
namespace {

Parameter* declare_biases(const LayerContext& context, const std::string& name, int64_t experts,
                          Range own, int64_t width) {
  ParameterSpec spec = ParameterSpec::of(
      {.name = name, .shape = {experts, width}, .split = {.ranges = {own}}}, Init::kZeros);
  spec.of_experts = true;
  return &context.parameters.add(std::move(spec));
}

/// x += shares * biases, for `shares` [rows, experts].
Tensor add_shares(const Tensor& x, const Tensor& shares, Parameter* biases) {
  const Tensor rounded = shares.detach().to(x.scalar_type());
  Tensor sum = x.detach().addmm_(rounded, biases->value());
  if (at::GradMode::is_enabled()) {
    const auto backward = [rounded, biases, learns = shares.requires_grad()](const Tensors& grads) {
      const Tensor d_sum = grads[0].contiguous();
      if (!biases->is_frozen() && d_sum.size(0) > 0) {
        ops::accumulate_group_grads(biases->grad().unsqueeze(0), rounded.unsqueeze(1),
                                    d_sum.unsqueeze(1));
      }
      return Tensors{d_sum, learns ? widen(at::mm(d_sum, biases->value().t())) : Tensor()};
    };
    record_backward("ExpertBiases", {x, shares}, {sum}, backward);
  }
  return sum;
}

}  // namespace

ExpertBiases::ExpertBiases(const LayerContext& context, const std::string& name, int64_t experts,
                           Range own, int64_t width)
    : own_experts_(own.size),
      gate_up_(declare_biases(context, name + ".gate_up_proj_bias", experts, own, 2 * width)),
      down_(declare_biases(context, name + ".down_proj_bias", experts, own, context.hidden_width)) {
}

Tensor ExpertBiases::add_to_gate_up(const Tensor& gate_up, const Routes& routes,
                                    const ops::TokenCopies& copies) const {
  const Tensor experts = routes.choices.take(copies.order).unsqueeze(1);
  return add_shares(gate_up, experts == at::arange(own_experts_, experts.options()), gate_up_);
}

Tensor ExpertBiases::add_to_sums(const Tensor& sums, const Routes& routes) const {
  // The last column takes the copies that go to other ranks.
  const Tensor shares = at::zeros({sums.size(0), own_experts_ + 1}, routes.weights.options())
                            .scatter_(1, routes.choices, routes.weights);
  return add_shares(sums, shares.narrow(1, 0, own_experts_), down_);
}

}  // namespace inphase
