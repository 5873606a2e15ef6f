#include "layers/experts.h"

#include "core/autograd.h"
#include "ops/skinny_gemm.h"
#include "parallel/collectives.h"

namespace inphase {
namespace {

int64_t share_of_experts(const Mesh& mesh, int64_t experts) {
  const int64_t ranks = mesh.tp.size() * mesh.ep.size();
  require(experts % ranks == 0, "--tp ", mesh.tp.size(), " with --ep ", mesh.layout.ep,
          " spreads experts over ", ranks, " ranks, which does not divide the model's ", experts,
          " experts");
  return experts / ranks;
}

Range experts_of_rank(const Mesh& mesh, int64_t experts) {
  const int64_t count = share_of_experts(mesh, experts);
  return {(mesh.ep.rank() * mesh.tp.size() + mesh.tp.rank()) * count, count};
}

Parameter* declare(const LayerContext& context, const std::string& name, const ExpertShape& shape,
                   int64_t outputs, int64_t inputs) {
  const Range experts = experts_of_rank(context.mesh, shape.experts);
  const Range own = {experts.begin * outputs, experts.size * outputs};
  const Section section = {.name = name,
                           .shape = {shape.experts * outputs, inputs},
                           .split = {.ranges = {own}},
                           .stacked = shape.experts,
                           .stored_transposed = shape.stored_transposed};
  ParameterSpec spec = ParameterSpec::of(section, Init::kNormal);
  spec.of_experts = true;
  return &context.add_quantised(std::move(spec));
}

/// Each copy's row of x, differentiably.
Tensor copy_out(const ops::TokenCopies& copies, const Tensor& x) {
  Tensor rows = x.detach().index_select(0, copies.sources);
  if (at::GradMode::is_enabled()) {
    record_backward("CopyOut", {x}, {rows}, [copies](const Tensors& grads) {
      return Tensors{ops::sum_copies(copies, grads[0], {})};
    });
  }
  return rows;
}

/// `ops::sum_copies`, differentiably.
Tensor collect(const ops::TokenCopies& copies, const Tensor& rows, const Tensor& addend) {
  Tensor sums = ops::sum_copies(copies, rows, addend);
  if (at::GradMode::is_enabled()) {
    record_backward("CollectCopies", {rows, addend}, {sums}, [copies](const Tensors& grads) {
      return Tensors{grads[0].index_select(0, copies.sources), grads[0]};
    });
  }
  return sums;
}

/// Tells each rank how many copies it gets, and drops those that go to none. It is the only place
/// where the host waits for the device.
AllToAllSplits exchange_counts(const RankGroup& ep, ops::TokenCopies& copies) {
  const Tensor sent = copies.starts.diff().to(at::kLong);
  const Tensor both = at::cat({sent, ep.all_to_all(sent)}).cpu();
  const int64_t* counts = both.const_data_ptr<int64_t>();
  AllToAllSplits splits = {{counts, counts + ep.size()},
                           {counts + ep.size(), counts + 2 * ep.size()}};
  const int64_t kept = c10::sum_integers(splits.sent);
  copies.order = copies.order.narrow(0, 0, kept);
  copies.sources = copies.sources.narrow(0, 0, kept);
  return splits;
}

}  // namespace

std::pair<Tensor, Tensor> Experts::Layer::forward(const ops::TokenCopies& copies,
                                                  const ops::CopyRows& x,
                                                  ops::Numerics numerics) const {
  const ops::LowRank adapter = lora ? lora->reduce(copies, x) : ops::LowRank();
  return {ops::project_by_expert(copies, x, weight->quantised(), adapter, numerics), adapter.low};
}

Tensor Experts::Layer::backward(const ops::TokenCopies& copies, const ops::CopyRows& x,
                                const Tensor& low, const ops::CopyRows& d_out) const {
  if (!weight->is_frozen()) {
    ops::accumulate_expert_grads(copies, weight->grad(), d_out, x);
  }
  Tensor d_x = ops::project_back_by_expert(copies, d_out, weight->quantised());
  if (lora) {
    lora->backward(copies, x, low, d_out, d_x);
  }
  return d_x;
}

bool Experts::Layer::fits_skinny_gemm([[maybe_unused]] const Tensor& x) const {
  if constexpr (kCudaBuilt) {
    // With more tokens, sorting them and reading each expert's codes once is faster.
    constexpr int64_t kMostPackedTokens = 8;
    const ops::Quantisation& quantisation = weight->spec().quantisation;
    if (lora || quantisation.emulates_activations()) {
      return false;
    }
    return weight->is_packed() ? x.size(0) <= kMostPackedTokens &&
                                     ops::cuda::is_skinny(x, weight->quantised().packed)
                               : !quantisation.rounds_activations();
  }
  return false;
}

Experts::Experts(const LayerContext& context, const std::string& name, ExpertShape shape)
    : mesh_(context.mesh),
      numerics_(context.numerics),
      glu_(shape.glu),
      own_experts_(share_of_experts(mesh_, shape.experts)),
      gate_up_(context, declare(context, name + ".gate_up_proj", shape, 2 * shape.width,
                                context.hidden_width)),
      down_(context,
            declare(context, name + ".down_proj", shape, context.hidden_width, shape.width)) {
  if (shape.biases) {
    biases_.emplace(context, name, shape.experts, experts_of_rank(mesh_, shape.experts),
                    shape.width);
  }
}

bool Experts::has_kernels() const {
  return gate_up_.weight->spec().shape.back() % 8 == 0 &&
         down_.weight->spec().shape.back() % 8 == 0;
}

bool Experts::is_skinny([[maybe_unused]] const Tensor& x) const {
  if constexpr (kCudaBuilt) {
    return mesh_.tp.size() * mesh_.ep.size() == 1 && glu_.is_swiglu() && !biases_ &&
           gate_up_.fits_skinny_gemm(x) && down_.fits_skinny_gemm(x) &&
           ops::cuda::SkinnyExperts::takes(x, numerics_);
  }
  return false;
}

Tensor Experts::forward_skinny([[maybe_unused]] const Tensor& x,
                               [[maybe_unused]] const Routes& routes,
                               [[maybe_unused]] const Tensor& residual,
                               [[maybe_unused]] ops::SplitNorm* begun_norm,
                               [[maybe_unused]] const SharedExpert& run_shared) const {
  if constexpr (kCudaBuilt) {
    const ops::cuda::SkinnyExperts routed(
        x, {routes.choices, routes.weights},
        {gate_up_.weight->quantised(), down_.weight->quantised(), own_experts_});
    const auto [shared, shared_gate] = run_shared();
    return routed.finish(residual, shared, shared_gate, begun_norm);
  }
  return {};
}

Tensor Experts::project_up(const ops::TokenCopies& copies, const Tensor& x) const {
  const ops::CopyRows input = {x, /*by_token=*/true};
  const auto [out, low] = gate_up_.forward(copies, input, numerics_);
  if (at::GradMode::is_enabled()) {
    record_backward(
        "ExpertsUp", {x}, {out}, [this, copies, input, low = low](const Tensors& grads) {
          const Tensor d_copies = gate_up_.backward(copies, input, low, {grads[0].contiguous()});
          return Tensors{ops::sum_copies(copies, d_copies, {})};
        });
  }
  return out;
}

Tensor Experts::project_down(const ops::TokenCopies& copies, const Tensor& x,
                             const Tensor& addend) const {
  const auto [outputs, low] = down_.forward(copies, {x}, numerics_);
  Tensor sums = ops::sum_copies(copies, outputs, addend);
  if (at::GradMode::is_enabled()) {
    record_backward(
        "ExpertsDown", {x, addend}, {sums}, [this, copies, x, low = low](const Tensors& grads) {
          const Tensor d_sums = grads[0].contiguous();
          return Tensors{down_.backward(copies, {x}, low, {d_sums, /*by_token=*/true}), d_sums};
        });
  }
  return sums;
}

Tensor Experts::run_own(const Tensor& x, const Routes& routes, const Tensor& addend) const {
  ops::TokenCopies copies(routes.choices, own_experts_);
  if (at::GradMode::is_enabled() && mesh_.tp.size() > 1 && mesh_.ep.size() == 1) {
    copies.keep_own();  // or the backward pass would keep room for all ranks' copies
  }
  // Weighing a copy before the second GEMM spares keeping that one's wide result.
  const Tensor factors = routes.weights.flatten().index_select(0, copies.order);
  Tensor gate_up = project_up(copies, x);
  if (biases_) {
    gate_up = biases_->add_to_gate_up(gate_up, routes, copies);
  }
  const Tensor sums = project_down(copies, ops::scaled_glu(gate_up, factors, glu_), addend);
  return biases_ ? biases_->add_to_sums(sums, routes) : sums;
}

Tensor Experts::run_across_ranks(const Tensor& x, const Tensor& ranks, const Routes& routes,
                                 const Tensor& addend) const {
  const RankGroup& ep = mesh_.ep;
  ops::TokenCopies copies(ranks, ep.size());
  const AllToAllSplits splits = exchange_counts(ep, copies);
  const Tensor labels = at::stack({routes.choices.to(at::kFloat), routes.weights}, 2).flatten(0, 1);

  const Tensors received =
      all_to_all_rows(ep, {copy_out(copies, x), labels.index_select(0, copies.order)}, splits);
  const Tensors label = received[1].split(1, 1);
  const Tensor outputs = run_own(received[0], {label[0].to(at::kLong), label[1]}, {});
  return collect(copies, all_to_all_rows(ep, {outputs}, splits.reversed()).front(), addend);
}

Tensor Experts::run_decode_step(const Tensor& x, const Routes& routes, const Tensor& addend) const {
  const RankGroup& ep = mesh_.ep;
  const int64_t rows = x.size(0);
  const int64_t per_row = routes.choices.size(1);
  const auto padded_bytes = [&](const Tensor& own, double padding) {
    return at::constant_pad_nd(own, {0, 0, 0, mesh_.lockstep->decode_rows() - rows}, padding)
        .view(at::kByte);
  };
  // A row and its routes travel in one message.
  const Tensor own_labels = at::cat({routes.choices.to(at::kFloat), routes.weights}, 1);
  const Tensor all = ep.all_gather(at::cat({padded_bytes(x, 0), padded_bytes(own_labels, -1)}, 1));
  const int64_t x_bytes = x.size(1) * x.element_size();
  const Tensor all_x = all.slice(1, 0, x_bytes).contiguous().view(x.scalar_type());
  const Tensors labels = all.slice(1, x_bytes).contiguous().view(at::kFloat).split(per_row, 1);
  const int64_t first_expert = (ep.rank() * mesh_.tp.size() + mesh_.tp.rank()) * own_experts_;
  Tensor choices = labels[0].to(at::kLong) - first_expert;
  choices.masked_fill_((choices < 0) | (choices >= own_experts_), own_experts_);

  // [ranks, count, width]: what each rank has computed for this one's first `count` rows.
  const auto bring_back = [&](const Tensor& outputs, int64_t count) {
    return ep.all_to_all(outputs).unflatten(0, {ep.size(), -1}).narrow(1, 0, count);
  };
  if (numerics_ == ops::Numerics::kFast) {
    const Tensor sums = bring_back(run_own(all_x, {choices, labels[1]}, {}), rows)
                            .sum(0, /*keepdim=*/false, at::kFloat);
    return (addend.defined() ? sums + addend : sums).to(x.scalar_type());
  }
  // Each copy comes back by itself, with zeros from the other ranks, to be added as in training.
  const Tensor outputs = run_own(all_x.repeat_interleave(per_row, 0),
                                 {choices.reshape({-1, 1}), labels[1].reshape({-1, 1})}, {});
  const ops::TokenCopies in_order(at::zeros_like(routes.choices), 1);
  return ops::sum_copies(in_order, bring_back(outputs, rows * per_row).sum(0), addend);
}

Tensor Experts::forward(const Tensor& x, const Routes& routes, const Tensor& addend) const {
  const RankGroup& tp = mesh_.tp;
  if (tp.size() * mesh_.ep.size() == 1) {
    return run_own(x, routes, addend);
  }
  if (mesh_.lockstep->decode_rows() > 0) {
    return run_decode_step(x, routes, addend);
  }
  const Tensor holders = at::div(routes.choices, own_experts_, "floor");
  const Tensor foreign = holders % tp.size() != tp.rank();
  const Tensor choices = routes.choices % own_experts_;
  if (mesh_.ep.size() == 1) {
    return run_own(x, {choices.masked_fill(foreign, own_experts_), routes.weights}, addend);
  }
  const Tensor ranks = at::div(holders, tp.size(), "floor").masked_fill(foreign, mesh_.ep.size());
  return run_across_ranks(x, ranks, {choices, routes.weights}, addend);
}

}  // namespace inphase
