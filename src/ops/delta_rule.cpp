#include "ops/delta_rule.h"

#include <limits>

#include "core/device.h"
#include "kernels/chunk.h"
#include "ops/cpu/ops.h"
#include "ops/dispatch.h"

namespace inphase::ops {
namespace {

Tensor l2_normalize(const Tensor& x) {
  return x * at::rsqrt((x * x).sum(-1, /*keepdim=*/true) + 1e-6);
}

/// The rule over rectangular inputs [segments, heads, chunks, chunk rows, width], where g and beta
/// have width 1. Inside a chunk the corrections that tokens write solve one triangular system, and
/// only the state passes from chunk to chunk.
DeltaRuleResult scan_chunks(const DeltaRuleInputs& in) {
  const int64_t rows = in.q.size(3);
  const Tensor log_decay = in.g.cumsum(3);
  const Tensor log_chunk_decay = log_decay.narrow(3, rows - 1, 1);

  // Masked before the exponential, which would overflow above the diagonal.
  const Tensor future = at::ones({rows, rows}, in.q.options().dtype(at::kBool)).triu(1);
  const Tensor pair_decay = (log_decay - log_decay.mT())
                                .masked_fill(future, -std::numeric_limits<double>::infinity())
                                .exp();
  const Tensor overlap = (in.beta * at::matmul(in.k, in.k.mT()) * pair_decay).tril(-1);
  const Tensor identity = at::eye(rows, overlap.options());
  const Tensor inverse =
      at::linalg_solve_triangular(overlap, identity, /*upper=*/false, /*left=*/true,
                                  /*unitriangular=*/true);

  const Tensors solve = (inverse * in.beta.mT()).unbind(2);
  const Tensors scores = (at::matmul(in.q, in.k.mT()) * pair_decay).unbind(2);
  const Tensors queries = (in.q * log_decay.exp()).unbind(2);
  const Tensors reading_keys = (in.k * log_decay.exp()).unbind(2);
  const Tensors writing_keys = (in.k * (log_chunk_decay - log_decay).exp()).unbind(2);
  const Tensors values = in.v.unbind(2);
  const Tensors chunk_decay = log_chunk_decay.exp().unbind(2);

  Tensor state = in.state;
  Tensors outputs;
  for (size_t i = 0; i < values.size(); ++i) {
    const Tensor written =
        at::matmul(solve[i], values[i] - at::matmul(reading_keys[i], state.mT()));
    outputs.push_back(at::matmul(queries[i], state.mT()) + at::matmul(scores[i], written));
    state = chunk_decay[i] * state + at::matmul(written.mT(), writing_keys[i]);
  }
  return {at::cat(outputs, 2), state};
}

}  // namespace

DeltaRuleResult reference::gated_delta_rule(const DeltaRuleInputs& inputs, const Segments& segments,
                                            DeltaRuleOptions options) {
  const at::Device device = inputs.v.device();
  const int64_t heads = inputs.v.size(1);
  const Tensor v = widen(inputs.v);
  const auto per_value_head = [&](const Tensor& x) {
    const Tensor unit = options.normalize ? l2_normalize(widen(x)) : widen(x);
    return unit.repeat_interleave(heads / x.size(1), 1);
  };
  const Tensor q = per_value_head(inputs.q) * options.scale;
  const Tensor k = per_value_head(inputs.k);

  std::vector<PaddedGroup> groups;
  std::vector<int64_t> order;
  Tensors outputs;
  Tensors states;
  for (const auto& members : group_by_length(segments)) {
    const int64_t chunk_rows =
        std::clamp<int64_t>(segments.length(members.front()), 1, kernels::kChunkRows);
    const PaddedGroup& group =
        groups.emplace_back(pad_segments(segments, members, device, chunk_rows));
    // Padding is all zeros: it neither decays the state nor writes to it.
    const Tensor padding = ~group.valid.unsqueeze(2).unsqueeze(3);
    const auto chunked = [&](const Tensor& x) {
      const Tensor padded = group.gather(x.to(v.scalar_type())).masked_fill(padding, 0);
      return padded.transpose(1, 2).unflatten(2, {-1, chunk_rows});
    };
    const Tensor state =
        inputs.state.defined()
            ? inputs.state.index_select(0, upload(members, device)).to(v.scalar_type())
            : at::zeros({std::ssize(members), heads, v.size(2), k.size(2)}, v.options());
    const DeltaRuleResult result =
        scan_chunks({chunked(q), chunked(k), chunked(v), chunked(inputs.g.unsqueeze(2)),
                     chunked(inputs.beta.unsqueeze(2)), state});
    outputs.push_back(result.output.transpose(1, 2));
    states.push_back(result.state);
    order.insert(order.end(), members.begin(), members.end());
  }

  DeltaRuleResult result = {unpad(segments, groups, outputs).to(inputs.v.scalar_type())};
  if (options.final_state) {
    result.state = at::cat(states).index_select(0, upload(at::tensor(order).argsort(), device));
  }
  return result;
}

DeltaRuleResult gated_delta_rule(const DeltaRuleInputs& inputs, const Segments& segments,
                                 DeltaRuleOptions options) {
  if constexpr (kCudaBuilt) {
    if (use_kernel("delta rule", inputs.v, inputs.k.size(2) == 128 && inputs.v.size(2) == 128,
                   "heads of width 128")) {
      return cuda::gated_delta_rule(inputs, segments, options);
    }
  }
  if (cpu::takes(inputs.v)) {
    return cpu::gated_delta_rule(inputs, segments, options);
  }
  return reference::gated_delta_rule(inputs, segments, options);
}

}  // namespace inphase::ops
