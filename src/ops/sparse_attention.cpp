#include "ops/sparse_attention.h"

#include "core/autograd.h"

namespace inphase::ops {
namespace {

/// What the backward pass keeps.
struct Pass {
  Tensor q;
  TopKKeys keys;
  Tensor sinks;
  SparseAttentionOptions options;
  Tensor output;
  Tensor log_sums;

  /// The gradients of q, both tables and the sinks.
  Tensors operator()(const Tensors& grads) const {
    const Tensor d_output = grads[0].contiguous();
    const Tensor d_q = at::empty_like(q);
    const Tensor d_keys = at::zeros({keys.rows(), keys.width()}, log_sums.options());
    const Tensor d_sums = at::empty_like(log_sums);
    for_each_tile(keys, q.size(1), options.value_width, [&](QueryTile own, const auto& products) {
      own(d_sums).copy_(products.dot(own(d_output), own(output)));
      const Tensor probabilities =
          products.restore_probabilities(own(q), options.scale, own(log_sums));
      const Tensor d_scores =
          products.score_gradients(own(d_output), options.scale, probabilities, own(d_sums));
      products.mix(d_scores, own(d_q));
      products.spread({d_scores, own(q)}, {probabilities, own(d_output)}, d_keys);
    });
    const Tensor rounded = d_keys.to(q.scalar_type());
    const int64_t split = keys.first.size(0);
    return {d_q, rounded.slice(0, 0, split),
            keys.second.defined() ? rounded.slice(0, split) : Tensor(),
            sinks.defined() ? -((sinks - log_sums).exp() * d_sums).sum(0) : Tensor()};
  }
};

}  // namespace

SparseAttentionResult sparse_attention(const Tensor& q, const TopKKeys& keys, const Tensor& sinks,
                                       SparseAttentionOptions options) {
  const auto floats = q.options().dtype(at::promote_types(q.scalar_type(), at::kFloat));
  const Tensor dense_q = q.detach().contiguous();
  const Tensor log_sums = at::empty({q.size(0), q.size(1)}, floats);
  SparseAttentionResult result = {
      at::empty({q.size(0), q.size(1), options.value_width}, q.options()),
      options.sum_heads ? at::empty(keys.picks.sizes(), floats) : Tensor()};
  const Tensors sources = {q, keys.first, keys.second, sinks};
  const bool learns = needs_backward(sources);
  for_each_tile(keys, q.size(1), options.value_width, [&](QueryTile own, const auto& products) {
    const auto softmax = products.softmax(products.score(own(dense_q)), options.scale, sinks);
    products.mix(softmax.probabilities, own(result.output));
    if (learns) {
      own(log_sums).copy_(softmax.log_sums);
    }
    if (options.sum_heads) {
      own(result.head_sums).copy_(softmax.probabilities.sum(1, false, log_sums.scalar_type()));
    }
  });
  if (learns) {
    record_backward("SparseAttention", sources, {result.output},
                    Pass{dense_q, keys, sinks, options, result.output.detach(), log_sums});
  }
  return result;
}

}  // namespace inphase::ops
