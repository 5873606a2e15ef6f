#include "layers/mla.h"

#include "core/device.h"
#include "ops/sparse_attention.h"

namespace inphase {
namespace {

// Of the norms inside this layer, whatever the config says of the others.
constexpr float kEps = 1e-6F;

Linear declare_queries(const LayerContext& context, const std::string& name,
                       const MlaOptions& options) {
  const int64_t width = options.heads * (options.plain_width + options.rope_width);
  return {
      context, options.query_rank, {{name, width, Split::of_rows(context.mesh.tp, {width})}}, {}};
}

Parameter* add_index_vector(const LayerContext& context, const std::string& name, int64_t width,
                            Init init) {
  ParameterSpec spec =
      ParameterSpec::of({.name = name, .shape = {width}, .split = Split::summed_copy()}, init);
  spec.fixed = Indexer::linear_options(context).fixed;
  return &context.parameters.add(std::move(spec));
}

/// The table that `Lookback::key_rows` counts in, with this rank's `rows` in it.
Tensor table_with(const Tensor& rows, const Lookback& lookback, const Cache* cache, size_t entry) {
  if (cache == nullptr) {
    return lookback.share(rows);
  }
  ops::write_rows(cache->per_token(entry), lookback.whole().own_cache_rows(), rows);
  return cache->per_token(entry);
}

ops::Candidates earlier_tokens(const Lookback& lookback) {
  if (lookback.is_decode_step()) {
    return {.rows = lookback.block_ends(1).to(at::kInt)};
  }
  ops::Candidates candidates = {.rows = lookback.key_rows().to(at::kInt)};
  for (size_t row = 0; row < lookback.host_segments().size(); ++row) {
    candidates.firsts.push_back(lookback.whole().keys.boundaries[lookback.host_segments()[row]]);
    candidates.counts.push_back(lookback.host_positions()[row] + 1);
  }
  return candidates;
}

}  // namespace

Mla::Mla(const LayerContext& context, const std::string& name, const MlaOptions& options)
    : options_(options),
      heads_(context.share_of(options.heads, "attention heads")),
      cp_(context.mesh.cp),
      input_(Linear::into_branch(context,
                                 {{name + ".q_a_proj", options.query_rank, Split::summed_copy()},
                                  {name + ".kv_a_proj_with_mqa",
                                   options.key_rank + options.rope_width, Split::summed_copy()}},
                                 {})),
      query_norm_(context, name + ".q_a_layernorm", options.query_rank, {kEps}),
      key_norm_(context, name + ".kv_a_layernorm", options.key_rank, {kEps}),
      queries_(declare_queries(context, name + ".q_b_proj", options)),
      expansion_(context, name + ".kv_b_proj",
                 {options.heads, options.plain_width + options.value_width, options.key_rank,
                  /*takes_adapter=*/true}),
      output_(Linear::out_of_branch(context, name + ".o_proj", options.heads * options.value_width,
                                    /*bias=*/false)),
      indexer_(context, {name + ".indexer.wq_b", name + ".indexer.weights_proj"},
               options.query_rank, options.indexer),
      index_keys_(Linear::into_branch(
          context, {{name + ".indexer.wk", options.indexer.width, Split::summed_copy()}},
          Indexer::linear_options(context))),
      index_norm_weight_(add_index_vector(context, name + ".indexer.k_norm.weight",
                                          options.indexer.width, Init::kOnes)),
      index_norm_bias_(add_index_vector(context, name + ".indexer.k_norm.bias",
                                        options.indexer.width, Init::kZeros)),
      rope_frequencies_(upload(options.rope_frequencies, context.device())),
      cached_keys_(
          context.cache.add_per_token({{options.key_rank + options.rope_width}, context.dtype()})),
      cached_index_keys_(context.cache.add_per_token({{options.indexer.width}, context.dtype()})) {
  context.cache.has_sparse_attention = true;
}

bool Mla::has_decode_kernels() const {
  const int64_t key_width = options_.key_rank + options_.rope_width;
  return key_width % 8 == 0 && options_.indexer.width % 8 == 0;
}

Tensor Mla::make_queries(const Tensor& latent, const ops::RopeRotation& rope) const {
  const Tensors parts = queries_.forward(latent)
                            .unflatten(1, {heads_, -1})
                            .split_with_sizes({options_.plain_width, options_.rope_width}, 2);
  const Tensor absorbed =
      expansion_.forward(parts[0], {{0, options_.plain_width}, /*transposed=*/true});
  return at::cat({absorbed, rope.of_last_pairs(parts[1])}, 2);
}

Tensor Mla::make_index_keys(const Tensor& x, const ops::RopeRotation& rope) const {
  const Tensor normed =
      at::layer_norm(widen(index_keys_.forward(x.detach())), {options_.indexer.width},
                     index_norm_weight_->tracked(), index_norm_bias_->tracked(), kEps);
  return rope.of_first_halves(normed).to(x.scalar_type());
}

Tensor Mla::forward(BranchEnds& ends, const ops::Batch& batch, const Cache* cache) const {
  const Tensor& x = ends.normed();
  const Lookback lookback(batch, cp_);
  const ops::RopeRotation rope(lookback.positions(), rope_frequencies_, options_.rope_magnitude);
  const Tensors parts = input_.forward(x).split_with_sizes(
      {options_.query_rank, options_.key_rank, options_.rope_width}, 1);
  const Tensor latent = query_norm_.forward(parts[0].contiguous()).normed;
  const Tensor own_keys =
      at::cat({key_norm_.forward(parts[1].contiguous()).normed, rope.of_last_pairs(parts[2])}, 1);
  const Tensor keys = table_with(own_keys, lookback, cache, cached_keys_);

  const bool teaches = indexer_.learns(batch);
  ops::IndexInputs index;
  {
    const at::AutoGradMode grad_mode(teaches);
    index = indexer_.inputs(x, latent);
    index.queries = rope.of_first_halves(index.queries);
    index.keys = table_with(make_index_keys(x, rope), lookback, cache, cached_index_keys_);
  }
  const Tensor picks = indexer_.pick(index, earlier_tokens(lookback));

  auto [mixed, attention] = ops::sparse_attention(make_queries(latent, rope), {keys, {}, picks}, {},
                                                  {options_.key_rank, options_.scale, teaches});
  if (teaches) {
    mixed = indexer_.attach_loss(mixed, index, picks, attention.narrow(1, 0, picks.size(1)), batch);
  }
  if (batch.is_decode_step()) {
    mixed.masked_fill_((batch.positions < 0).view({-1, 1, 1}), 0);  // padding has no key
  }
  const Tensor values = expansion_.forward(mixed, {{options_.plain_width, options_.value_width}});
  return ends.leave(output_, values.flatten(1));
}

BranchCosts Mla::costs() const {
  const int64_t key_width = options_.key_rank + options_.rope_width;
  const int64_t per_head = options_.plain_width + options_.rope_width + key_width +
                           options_.key_rank + options_.value_width;
  return {.kept_values = heads_ * per_head + 2 * options_.query_rank + (1 + cp_.size()) * key_width,
          .kept_bytes = 4 * options_.indexer.top_k,
          .key_products = heads_ * (key_width + options_.key_rank),
          .most_keys = options_.indexer.top_k,
          .gathered_values = key_width,
          .gathered_forward_values = options_.indexer.width};
}

}  // namespace inphase
