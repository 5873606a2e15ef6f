#include "layers/compressed_attention.h"

#include <cmath>

#include "core/device.h"
#include "ops/dispatch.h"
#include "ops/sparse_attention.h"

namespace inphase {
namespace {

Linear declare_queries(const LayerContext& context, const std::string& name,
                       const CompressedAttentionOptions& options) {
  const int64_t width = options.heads * options.width;
  return {
      context, options.query_rank, {{name, width, Split::of_rows(context.mesh.tp, {width})}}, {}};
}

CompressorOptions compression(const CompressedAttentionOptions& options, int64_t width) {
  return {options.ratio, options.indexer.has_value(), width,
          options.norm,  options.rope_frequencies,    options.rope_magnitude};
}

}  // namespace

CompressedAttention::CompressedAttention(const LayerContext& context, const std::string& name,
                                         const CompressedAttentionOptions& options)
    : options_(options),
      groups_(context.share_of(options.output_groups, "groups of attention heads (o_groups)")),
      heads_(context.share_of(options.heads, "attention heads")),
      cp_(context.mesh.cp),
      input_(Linear::into_branch(context,
                                 {{name + ".q_a_proj", options.query_rank, Split::summed_copy()},
                                  {name + ".kv_proj", options.width, Split::summed_copy()}},
                                 {})),
      query_norm_(context, name + ".q_a_norm", options.query_rank, options.norm),
      key_norm_(context, name + ".kv_norm", options.width, options.norm),
      queries_(declare_queries(context, name + ".q_b_proj", options)),
      // peft would take it for a plain linear layer, and so could not load an adapter on it.
      grouped_output_(context, name + ".o_a_proj",
                      {options.output_groups, options.output_rank,
                       options.heads * options.width / options.output_groups,
                       /*takes_adapter=*/false}),
      output_(Linear::out_of_branch(context, name + ".o_b_proj",
                                    options.output_groups * options.output_rank, /*bias=*/false)),
      sinks_(&context.parameters.add(name + ".sinks", {options.heads}, Init::kZeros,
                                     Split::of_rows(context.mesh.tp, {options.heads}))),
      rope_frequencies_(upload(options.rope_frequencies, context.device())),
      cached_window_(
          context.cache.add_per_slot({{options.window, options.width}, context.dtype()})) {
  context.cache.has_sparse_attention = true;
  if (options.ratio > 0) {
    compressor_.emplace(context, name + ".compressor", compression(options, options.width),
                        Linear::Options{.sensitive = true});
  }
  if (options.indexer) {
    const std::string prefix = name + ".compressor.indexer";
    selector_ = {Indexer(context, {prefix + ".q_b_proj", prefix + ".scorer.weights_proj"},
                         options.query_rank, *options.indexer),
                 Compressor(context, prefix, compression(options, options.indexer->width),
                            Indexer::linear_options(context))};
  }
}

bool CompressedAttention::has_decode_kernels() const {
  return options_.width % 8 == 0 && (!options_.indexer || options_.indexer->width % 8 == 0);
}

Tensor CompressedAttention::make_queries(const Tensor& latent,
                                         const ops::RopeRotation& rope) const {
  const Tensor heads = queries_.forward(latent).view({-1, options_.width});
  const Tensor ones = at::ones({options_.width}, rope_frequencies_.options());
  const Tensor normed = ops::rms_norm(heads, ones, options_.norm).normed;
  return rope.of_last_pairs(normed.view({-1, heads_, options_.width}));
}

CompressedAttention::Entries CompressedAttention::find_entries(
    const Tensor& x, const Tensor& latent, const ops::RopeRotation& rope, const Lookback& lookback,
    const Cache* cache, bool teaches) const {
  if (!compressor_) {
    return {};
  }
  Entries entries = {.table = compressor_->forward(x, lookback, cache)};
  const ops::Candidates candidates = compressor_->visible(lookback);
  // This is the same on all ranks of CP, which keeps their backward passes in step.
  const bool any = candidates.rows.numel() > 0;
  if (selector_) {
    const at::AutoGradMode grad_mode(teaches);
    entries.index = selector_->indexer.inputs(x, latent);
    entries.index.queries = rope.of_last_pairs(entries.index.queries);
    entries.index.keys = selector_->keys.forward(x.detach(), lookback, cache);
    entries.picks = any ? selector_->indexer.pick(entries.index, candidates) : Tensor();
  } else if (any) {
    entries.picks = candidates.all();
  }
  return entries;
}

Tensor CompressedAttention::forward(BranchEnds& ends, const ops::Batch& batch,
                                    const Cache* cache) const {
  const Tensor& x = ends.normed();
  ops::say_once("the grouped output projection is " + grouped_output_.method());
  const Lookback lookback(batch, cp_);
  const ops::RopeRotation rope(lookback.positions(), rope_frequencies_, options_.rope_magnitude);
  const Tensors parts =
      input_.forward(x).split_with_sizes({options_.query_rank, options_.width}, 1);
  const Tensor latent = query_norm_.forward(parts[0].contiguous()).normed;
  Tensor keys = lookback.share(rope.of_last_pairs(key_norm_.forward(parts[1].contiguous()).normed));
  if (cache != nullptr) {
    keys = lookback.with_recent(keys, cache->per_slot(cached_window_));
  }
  Tensor picks = lookback.own_windows(options_.window);

  const bool teaches = selector_ && selector_->indexer.learns(batch);
  const auto [table, entries, index] = find_entries(x, latent, rope, lookback, cache, teaches);
  if (entries.defined()) {
    picks = at::cat({picks, at::where(entries < 0, entries, entries + keys.size(0))}, 1);
  }
  const auto scale = static_cast<float>(1 / std::sqrt(options_.width));
  auto [mixed, attention] = ops::sparse_attention(
      make_queries(latent, rope), {keys, entries.defined() ? table : Tensor(), picks},
      sinks_->tracked(), {options_.width, scale, teaches});
  if (selector_ && teaches && entries.defined()) {
    mixed = selector_->indexer.attach_loss(
        mixed, index, entries, attention.narrow(1, options_.window, entries.size(1)), batch);
  }

  // The values are the keys, RoPE included. Undoing the query's rotation leaves a relative one.
  const Tensor groups = rope.reversed().of_last_pairs(mixed).view({x.size(0), groups_, -1});
  return ends.leave(output_, grouped_output_.forward(groups).flatten(1));
}

BranchCosts CompressedAttention::costs() const {
  const int64_t pooled = compressor_ ? compressor_->projected_width() : 0;
  const int64_t picks = options_.window + (options_.indexer ? options_.indexer->top_k : 0);
  return {.kept_values = 4 * heads_ * options_.width + groups_ * options_.output_rank +
                         2 * options_.query_rank + (1 + cp_.size()) * options_.width,
          .kept_bytes = 4 * picks + 6 * pooled * cp_.size(),
          .key_products = 2 * heads_ * options_.width,
          .most_keys = picks,
          .gathered_values = options_.width + pooled,
          .gathered_forward_values = selector_ ? selector_->keys.projected_width() : 0};
}

}  // namespace inphase
