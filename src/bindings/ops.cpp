// `inphase.ops`: the engine's ops on a caller's own tensors.

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <cmath>

#include "bindings/bindings.h"
#include "core/error.h"
#include "ops/delta_rule.h"

namespace inphase::bindings {
namespace {

void check_tensor(const char* name, const Tensor& tensor, at::IntArrayRef shape, const Tensor& q) {
  require(tensor.sizes() == shape, name, " must have the shape ", shape, ", but has ",
          tensor.sizes());
  require(tensor.is_floating_point(), name, " must be floating-point, but is ", tensor.dtype());
  require(tensor.device() == q.device(), name, " is on ", tensor.device(), ", but q is on ",
          q.device());
}

std::vector<int32_t> sequence_edges(const std::optional<std::vector<int32_t>>& given, int64_t batch,
                                    int64_t tokens) {
  if (!given) {
    std::vector<int32_t> edges;
    for (int64_t index = 0; index <= batch; ++index) {
      edges.push_back(static_cast<int32_t>(index * tokens));
    }
    return edges;
  }
  require(batch == 1, "with cu_seqlens the batch size must be 1, but it is ", batch);
  require(given->size() >= 2 && given->front() == 0,
          "cu_seqlens must start at 0 and have 2 or more entries");
  require(std::ranges::is_sorted(*given), "cu_seqlens must never fall");
  require(given->back() == tokens, "cu_seqlens must end at the number of tokens, ", tokens,
          ", but ends at ", given->back());
  return *given;
}

std::pair<Tensor, std::optional<Tensor>> gated_delta_rule(
    const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g, const Tensor& beta,
    std::optional<double> scale, const std::optional<Tensor>& initial_state,
    bool output_final_state, bool normalize,
    const std::optional<std::vector<int32_t>>& boundaries) {
  require(q.dim() == 4 && v.dim() == 4 && q.numel() > 0 && v.numel() > 0,
          "q and v must be non-empty [batch, tokens, heads, width], but are ", q.sizes(), " and ",
          v.sizes());
  const int64_t batch = q.size(0);
  const int64_t tokens = q.size(1);
  const int64_t heads = v.size(2);
  check_tensor("k", k, q.sizes(), q);
  check_tensor("v", v, {batch, tokens, heads, v.size(3)}, q);
  check_tensor("g", g, {batch, tokens, heads}, q);
  check_tensor("beta", beta, {batch, tokens, heads}, q);
  require(q.dtype() == v.dtype() && k.dtype() == v.dtype(),
          "q, k and v must have one dtype, but have ", q.dtype(), ", ", k.dtype(), " and ",
          v.dtype());
  require(heads % q.size(2) == 0, "the ", heads, " value heads must be a multiple of the ",
          q.size(2), " key heads");

  const c10::DeviceGuard guard(q.device());
  const ops::Segments segments(sequence_edges(boundaries, batch, tokens), q.device());
  const auto wide = at::promote_types(v.scalar_type(), at::kFloat);
  ops::DeltaRuleInputs inputs = {q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1),
                                 g.flatten(0, 1).to(wide), beta.flatten(0, 1).to(wide)};
  if (initial_state) {
    check_tensor("initial_state", *initial_state, {segments.count(), heads, q.size(3), v.size(3)},
                 q);
    inputs.state = initial_state->to(wide).mT();
  }
  const auto query_scale = static_cast<float>(scale.value_or(1 / std::sqrt(q.size(3))));
  const ops::DeltaRuleResult result =
      ops::gated_delta_rule(inputs, segments, {query_scale, normalize, output_final_state});
  return {result.output.unflatten(0, {batch, tokens}),
          output_final_state ? std::optional(result.state.mT().contiguous()) : std::nullopt};
}

}  // namespace

void bind_ops(py::module_& module) {
  module.def("gated_delta_rule", gated_delta_rule, WithoutGil());
}

}  // namespace inphase::bindings
