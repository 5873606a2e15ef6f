#include "layers/attention.h"

#include "core/device.h"
#include "ops/picked_attention.h"

namespace inphase {
namespace {

/// With fewer key heads than ranks, neighbouring ranks hold copies of one.
int64_t key_head_copies(const LayerContext& context, const ops::AttentionShape& whole) {
  const int64_t ranks = context.mesh.tp.size();
  return ranks % whole.key_heads == 0 ? ranks / whole.key_heads : 1;
}

ops::AttentionShape own_shape(const LayerContext& context, ops::AttentionShape shape) {
  shape.query_heads = context.share_of(shape.query_heads, "attention heads");
  shape.key_heads =
      context.share_of(shape.key_heads * key_head_copies(context, shape), "key and value heads");
  return shape;
}

Split split_keys(const LayerContext& context, const ops::AttentionShape& whole) {
  const RankGroup& tp = context.mesh.tp;
  const int64_t copies = key_head_copies(context, whole);
  const int64_t own_columns = whole.key_columns() * copies / tp.size();
  return {.ranges = {{tp.rank() / copies * own_columns, own_columns}},
          .copies = copies,
          .summed = true};
}

Linear declare_input(const LayerContext& context, const std::string& name,
                     const AttentionOptions& options) {
  const ops::AttentionShape& whole = options.shape;
  const RankGroup& tp = context.mesh.tp;
  const Split keys = split_keys(context, whole);
  return Linear::into_branch(
      context,
      {{name + ".q_proj", whole.query_columns(), Split::of_rows(tp, {whole.query_columns()})},
       {name + ".k_proj", whole.key_columns(), keys},
       {name + ".v_proj", whole.key_columns(), keys}},
      {.bias = options.input_bias});
}

}  // namespace

Attention::Attention(const LayerContext& context, const std::string& name,
                     const AttentionOptions& options)
    : shape_(own_shape(context, options.shape)),
      exchange_(context.mesh.cp, shape_, context.parameters.options().device()),
      input_(declare_input(context, name, options)),
      output_(Linear::out_of_branch(context, name + ".o_proj",
                                    options.shape.query_heads * shape_.width, options.output_bias)),
      value_bytes_(static_cast<int64_t>(at::elementSize(context.dtype()))),
      rope_frequencies_(upload(options.rope_frequencies, context.parameters.options().device())) {
  if (options.query_key_norm) {
    const auto add_norm = [&](const char* suffix) {
      return &add_norm_weight(context.parameters, name + suffix, shape_.width, shape_.norm,
                              Split::summed_copy());
    };
    query_norm_ = add_norm(".q_norm");
    key_norm_ = add_norm(".k_norm");
  }
  if (options.projection_norms) {
    projection_norms_.emplace(context, name, options.shape, split_keys(context, options.shape));
  }
  if (const int64_t heads = options.shape.query_heads; options.sinks) {
    sinks_ = &context.parameters.add(name + ".sinks", {heads}, Init::kNormal,
                                     Split::of_rows(context.mesh.tp, {heads}));
  }
  if (options.indexer) {
    indexer_.emplace(context, name + ".indexer", *options.indexer, shape_.norm);
  }
  for (size_t* entry : {&keys_, &values_}) {
    *entry = shape_.window > 0
                 ? context.cache.add_per_slot(
                       {.shape = {ops::ring_rows(shape_.window), shape_.key_heads, shape_.width},
                        .dtype = context.dtype(),
                        .is_ring = true})
                 : context.cache.add_per_token({{shape_.key_heads, shape_.width}, context.dtype()});
  }
}

Tensor Attention::forward(BranchEnds& ends, const ops::Batch& batch, const Cache* cache) const {
  ops::AttentionWeights weights = {.rope_frequencies = rope_frequencies_};
  if (query_norm_ != nullptr) {
    weights.query_norm = query_norm_->tracked();
    weights.key_norm = key_norm_->tracked();
  }
  if (sinks_ != nullptr) {
    weights.sinks = batch.shard ? exchange_.own_heads(sinks_->tracked()) : sinks_->tracked();
  }
  const Tensor picks = indexer_ ? indexer_->pick(ends.normed(), batch, cache, rope_frequencies_,
                                                 shape_.rope_magnitude)
                                : Tensor();
  ops::AttentionCache stored;
  if (cache != nullptr && shape_.window > 0) {
    stored = {cache->per_slot(keys_), cache->per_slot(values_)};
  } else if (cache != nullptr) {
    stored = {cache->per_token(keys_), cache->per_token(values_)};
  }
  const auto attend = [&](const Tensor& heads, const ops::AttentionShape& shape,
                          const ops::Batch& rows) {
    return picks.defined() ? ops::picked_attention(heads, weights, shape, rows, stored, picks)
                           : ops::attention(heads, weights, shape, rows, stored);
  };
  Tensor projected = ends.enter(input_);
  if (projection_norms_) {
    projected = projection_norms_->forward(projected);
  }
  if (batch.shard) {
    const Tensor mixed =
        attend(exchange_.to_heads(projected), exchange_.shape(), batch.shard->whole);
    return ends.leave(output_, exchange_.to_rows(mixed));
  }
  return ends.leave(output_, attend(projected, shape_, batch));
}

BranchCosts Attention::costs() const {
  const ops::AttentionShape& shape = exchange_.shape();
  const int64_t ranks = exchange_.ranks();
  const int64_t projected = ranks * (shape.query_columns() + 2 * shape.key_columns());
  const int64_t mixed = ranks * shape.query_heads * shape.width;
  // Besides the projection: the rotated queries and keys, and the output before and after its gate.
  BranchCosts costs = {
      .kept_values = projected + ranks * shape.key_columns() + mixed * (shape.gated ? 3 : 2),
      .key_products = 2 * shape_.query_heads * shape_.width,
      .most_keys = shape_.window,
      .exchanged_values = ranks > 1 ? projected + mixed : 0};
  if (projection_norms_) {
    projection_norms_->add_costs(costs);
  }
  if (indexer_) {
    indexer_->add_costs(costs, ranks * shape.key_heads, value_bytes_);
  }
  return costs;
}

bool Attention::has_decode_kernels() const {
  return ops::attention_has_kernels(shape_, rope_frequencies_.size(0)) &&
         (!indexer_ || indexer_->has_decode_kernels());
}

}  // namespace inphase
