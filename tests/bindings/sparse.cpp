// `inphase._testing`: the ops of experts, sparse attention and quantisation, and single branches.

#include "core/autograd.h"
#include "layers/grouped_linear.h"
#include "ops/experts.h"
#include "ops/gemm.h"
#include "ops/indexer.h"
#include "ops/rope.h"
#include "ops/sinkhorn.h"
#include "ops/sparse_attention.h"
#include "ops/swiglu.h"
#include "rl/policy.h"
#include "testing.h"

namespace inphase::bindings {
namespace {

using OptionalTensor = std::optional<Tensor>;

/// For each token the sum of its experts' outputs, and the gradients of x and the weight.
Tensors expert_gemms(const Tensor& x, const Tensor& choices, int64_t experts, const Tensor& weight,
                     const Tensor& d_sums) {
  const ops::TokenCopies copies(choices, experts);
  const Tensor out = ops::project_by_expert(copies, {x, true}, weight, ops::Numerics::kFast);
  const Tensor d_x = ops::project_back_by_expert(copies, {d_sums, true}, weight);
  const Tensor grad = at::ones_like(weight, at::kFloat);
  ops::accumulate_expert_grads(copies, grad, {d_sums, true},
                               {x.index_select(0, copies.sources), false});
  return {ops::sum_copies(copies, out, {}), ops::sum_copies(copies, d_x, {}), grad - 1};
}

Tensor rotate_heads(const Tensor& x, const Tensor& positions, const Tensor& frequencies,
                    float magnitude, bool interleaved) {
  const ops::RopeRotation rope(positions, frequencies, magnitude);
  return interleaved ? rope.of_last_pairs(x) : rope.of_first_halves(x);
}

Tensor scaled_glu(const Tensor& gate_up, const OptionalTensor& factors, float limit, float slope,
                  float cubic, float up_offset, bool interleaved) {
  return ops::scaled_glu(gate_up, factors.value_or(Tensor()),
                         {limit, slope, cubic, up_offset, interleaved});
}

Tensors sparse_attention(const Tensor& q, const Tensor& first, const OptionalTensor& second,
                         const Tensor& picks, const OptionalTensor& sinks, int64_t value_width,
                         float scale) {
  const auto [output, head_sums] =
      ops::sparse_attention(q, {first, second.value_or(Tensor()), picks}, sinks.value_or(Tensor()),
                            {value_width, scale, /*sum_heads=*/true});
  return {output, head_sums};
}

Tensor top_k_keys(const Tensor& queries, const Tensor& weights, const Tensor& keys,
                  const Tensor& rows, const Tokens& firsts, const Tokens& counts, int64_t top_k) {
  return ops::top_k_keys({queries, weights, keys}, {rows, firsts, counts}, top_k);
}

/// The GEMM's result, and the gradients of x and the weight.
Tensors quantised_gemms(const Tensor& x, const Tensor& weight, const OptionalTensor& residual,
                        const Tensor& d_out, const Tuning& tuning, bool emulated) {
  ops::QuantisedWeight quantised = {tuning.quantisation, weight};
  quantised.quantisation.emulated = emulated;
  quantised.refresh();
  const auto [out, input] = ops::project(x, quantised, residual.value_or(Tensor()),
                                         ops::Numerics::kFast, /*keep_input=*/true);
  const Tensor grad = at::ones_like(weight, at::kFloat);
  const Tensor d_x = ops::project_back(d_out, quantised, input, grad);
  return {out, d_x, grad - 1};
}

/// The same for a grouped projection, whose weight is [groups, out, in].
Tensors grouped_gemms(const Tensor& x, const Tensor& weight, const Tensor& d_out,
                      const Tuning& tuning) {
  const Mesh mesh;
  Parameters parameters(weight.options(), /*frozen_base=*/false, mesh);
  CacheLayout cache;
  const LoraOptions no_adapter;
  const GroupedLinear layer({parameters, cache, 0, ops::Numerics::kFast, no_adapter, mesh, tuning},
                            "grouped", {weight.size(0), weight.size(1), weight.size(2), false});
  Parameter& parameter = *parameters.begin();
  parameter.allocate(/*trainable=*/true);
  parameter.value().copy_(weight.flatten(0, 1));
  const Tensor leaf = x.detach().requires_grad_();
  const Tensor out = layer.forward(leaf);
  out.backward(d_out);
  return {out.detach(), leaf.grad(), parameter.grad().view_as(weight)};
}

/// The forward and backward pass of one block's branch over one sequence.
void train_branch(Policy& policy, size_t block, const Tensor& x, const Tensor& d_out) {
  const Model& model = *policy.model;
  const Tokens tokens(x.size(0));
  const ops::Batch batch = model.make_batch({{.tokens = tokens}});
  const at::AutoGradMode grad_mode(true);
  BranchEnds ends(as_leaf(x));
  run_backward(model.blocks().at(block).branch().forward(ends, batch, nullptr), d_out);
}

}  // namespace

void bind_sparse_testing(py::module_& testing) {
  testing.def("expert_gemms", expert_gemms, WithoutGil());
  testing.def("rotate_heads", rotate_heads, WithoutGil());
  testing.def("scaled_glu", scaled_glu, WithoutGil());
  testing.def("sparse_attention", sparse_attention, WithoutGil());
  testing.def("top_k_keys", top_k_keys, WithoutGil());
  testing.def("sinkhorn", ops::sinkhorn, WithoutGil());
  testing.def("project_groups", ops::project_groups, WithoutGil());
  testing.def("quantised_gemms", quantised_gemms, WithoutGil());
  testing.def("grouped_gemms", grouped_gemms, WithoutGil());
  testing.def("train_branch", train_branch, WithoutGil());
}

}  // namespace inphase::bindings
