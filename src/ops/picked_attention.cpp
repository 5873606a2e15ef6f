#include "ops/picked_attention.h"

#include <cmath>

#include "core/autograd.h"
#include "ops/rope.h"
#include "ops/top_k_keys.h"

namespace inphase::ops {
namespace {

/// Attention of q [queries, heads, width] over picked rows of a table of keys and one of values.
class PickedAttention {
 public:
  PickedAttention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& picks)
      : q_(q.detach().contiguous()),
        keys_(k.detach(), {}, picks),
        values_(keys_),
        scale_(static_cast<float>(1 / std::sqrt(q.size(2)))),
        output_(at::empty_like(q_)),
        log_sums_(at::empty({q.size(0), q.size(1)}, q_.options().dtype(at::kFloat))) {
    values_.first = v.detach().contiguous();
    for_tiles([&](QueryTile own, const TopKGemms& keys, const TopKGemms& values) {
      const auto softmax = keys.softmax(keys.score(own(q_)), scale_, {});
      values.mix(softmax.probabilities, own(output_));
      own(log_sums_).copy_(softmax.log_sums);
    });
  }

  Tensor output() const { return output_.detach(); }

  /// The gradients of q, k and v.
  Tensors operator()(const Tensors& grads) const {
    const Tensor d_output = grads[0].contiguous();
    const Tensor d_q = at::empty_like(q_);
    const Tensor d_k = at::zeros_like(keys_.first, at::kFloat);
    const Tensor d_v = at::zeros_like(d_k);
    for_tiles([&](QueryTile own, const TopKGemms& keys, const TopKGemms& values) {
      const Tensor probabilities = keys.restore_probabilities(own(q_), scale_, own(log_sums_));
      const Tensor d_scores = values.score_gradients(own(d_output), scale_, probabilities,
                                                     values.dot(own(d_output), own(output_)));
      keys.mix(d_scores, own(d_q));
      keys.spread({d_scores, own(q_)}, {}, d_k);
      values.spread({probabilities, own(d_output)}, {}, d_v);
    });
    return {d_q, d_k.to(q_.scalar_type()), d_v.to(q_.scalar_type())};
  }

 private:
  template <typename Work>
  void for_tiles(const Work& work) const {
    for_each_tile(keys_, q_.size(1), q_.size(2), [&](QueryTile own, const TopKGemms& keys) {
      work(own, keys, *tile_gemms(values_, own, q_.size(1), q_.size(2)));
    });
  }

  Tensor q_;
  TopKKeys keys_;
  TopKKeys values_;
  float scale_;
  Tensor output_;
  Tensor log_sums_;
};

/// Each key head of a token is a row of the tables, and the query heads that share it are one
/// query.
Tensor attend_by_key_head(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& picks) {
  const int64_t key_heads = k.size(1);
  const Tensor rows = picks.to(at::kInt).unsqueeze(1);
  const Tensor heads = at::arange(key_heads, rows.options()).unsqueeze(1);
  const Tensor by_head = at::add(heads, rows, key_heads).masked_fill_(rows < 0, -1);
  const Tensors sources = {q.unflatten(1, {key_heads, -1}).flatten(0, 1), k.flatten(0, 1),
                           v.flatten(0, 1)};
  const PickedAttention pass(sources[0], sources[1], sources[2], by_head.flatten(0, 1));
  const Tensor output = pass.output();
  if (needs_backward(sources)) {
    record_backward("PickedAttention", sources, {output}, pass);
  }
  return output.view(q.sizes());
}

}  // namespace

Tensor picked_attention(const Tensor& projected, const AttentionWeights& weights,
                        const AttentionShape& shape, const Batch& batch,
                        const AttentionCache& cache, const Tensor& picks) {
  const Tensors parts = projected.split_with_sizes(
      {shape.query_columns(), shape.key_columns(), shape.key_columns()}, 1);
  const Tensors query_and_gate =
      parts[0].unflatten(1, {shape.query_heads, -1}).split(shape.width, 2);
  const RopeRotation rope(batch.positions, weights.rope_frequencies, shape.rope_magnitude);
  const auto prepare = [&](const Tensor& heads, const Tensor& norm) {
    const Tensor rows = heads.reshape({-1, shape.width});
    const Tensor normed = norm.defined() ? rms_norm(rows, norm, shape.norm).normed : rows;
    return rope.of_first_halves(normed.view({projected.size(0), -1, shape.width}));
  };
  const Tensor q = prepare(query_and_gate[0], weights.query_norm);
  Tensor k = prepare(parts[1], weights.key_norm);
  Tensor v = parts[2].unflatten(1, {shape.key_heads, -1});
  if (cache.keys.defined()) {
    const Tensor targets = batch.own_cache_rows();
    write_rows(cache.keys.flatten(1), targets, k.flatten(1));
    write_rows(cache.values.flatten(1), targets, parts[2]);
    k = cache.keys;
    v = cache.values;
  }
  Tensor mixed = attend_by_key_head(q, k, v, picks);
  if (shape.gated) {
    mixed = (mixed * at::sigmoid(widen(query_and_gate[1]))).to(projected.scalar_type());
  }
  return mixed.flatten(1);
}

}  // namespace inphase::ops
