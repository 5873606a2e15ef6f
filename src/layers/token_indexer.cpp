#include "layers/token_indexer.h"

namespace inphase {
namespace {

constexpr double kIndexNormEps = 1e-6;  // whatever the config says of other norms

Parameter* add_index_vector(const LayerContext& context, const std::string& name, int64_t width,
                            Init init) {
  ParameterSpec spec =
      ParameterSpec::of({.name = name, .shape = {width}, .split = Split::summed_copy()}, init);
  spec.fixed = Indexer::linear_options(context).fixed;
  return &context.parameters.add(std::move(spec));
}

}  // namespace

TokenIndexer::TokenIndexer(const LayerContext& context, const std::string& name,
                           int64_t latent_width, int64_t rope_width, TokenIndexerOptions options)
    : Indexer(context, {name + ".wq_b", name + ".weights_proj"}, latent_width, options.shape),
      rope_width_(rope_width),
      interleaved_rope_(options.interleaved_rope),
      keys_(Linear::into_branch(context,
                                {{name + ".wk", options.shape.width, Split::summed_copy()}},
                                linear_options(context))),
      norm_weight_(
          add_index_vector(context, name + ".k_norm.weight", options.shape.width, Init::kOnes)),
      norm_bias_(
          add_index_vector(context, name + ".k_norm.bias", options.shape.width, Init::kZeros)),
      cached_keys_(context.cache.add_per_token({{options.shape.width}, context.dtype()})) {}

Tensor TokenIndexer::rotate(const Tensor& x, const ops::RopeRotation& rope) const {
  if (!interleaved_rope_) {
    return rope.of_first_halves(x);
  }
  const Tensors parts = x.split_with_sizes({rope_width_, x.size(-1) - rope_width_}, -1);
  return at::cat({rope.of_last_pairs(parts[0]), parts[1]}, -1);
}

ops::IndexInputs TokenIndexer::all_inputs(const Tensor& x, const Tensor& latent,
                                          const ops::RopeRotation& rope, const Lookback& lookback,
                                          const Cache* cache) const {
  ops::IndexInputs all = inputs(x, latent);
  all.queries = rotate(all.queries, rope);
  const Tensor normed =
      at::layer_norm(widen(keys_.forward(x.detach())), {keys_.output_width()},
                     norm_weight_->tracked(), norm_bias_->tracked(), kIndexNormEps);
  all.keys = lookback.table_with(rotate(normed, rope).to(x.scalar_type()), cache, cached_keys_);
  return all;
}

}  // namespace inphase
