#include "layers/mla.h"

#include "core/device.h"
#include "ops/attention.h"
#include "ops/sparse_attention.h"

namespace inphase {
namespace {

// Of the norms inside this layer, whatever the config says of the others.
constexpr float kEps = 1e-6F;

// A prefill expands its past only while that is at most this many times its own rows.
constexpr int64_t kMostExpandedKeys = 8;
constexpr int64_t kMostListedKeys = int64_t{1} << 25;

Linear declare_latents(const LayerContext& context, const std::string& name,
                       const MlaOptions& options) {
  std::vector<Linear::Output> outputs;
  if (options.query_rank > 0) {
    outputs.push_back({name + ".q_a_proj", options.query_rank, Split::summed_copy()});
  }
  outputs.push_back(
      {name + ".kv_a_proj_with_mqa", options.key_rank + options.rope_width, Split::summed_copy()});
  return Linear::into_branch(context, outputs, {});
}

Linear declare_queries(const LayerContext& context, const std::string& name,
                       const MlaOptions& options) {
  const int64_t width = options.heads * (options.plain_width + options.rope_width);
  const Split heads = Split::of_rows(context.mesh.tp, {width});
  if (options.query_rank == 0) {
    return Linear::into_branch(context, {{name + ".q_proj", width, heads}}, {});
  }
  return {context, options.query_rank, {{name + ".q_b_proj", width, heads}}, {}};
}

ops::Candidates earlier_tokens(const Lookback& lookback) {
  if (lookback.is_decode_step()) {
    return {.rows = lookback.whole().block_ends(1).to(at::kInt)};
  }
  ops::Candidates candidates = {.rows = lookback.key_rows().to(at::kInt)};
  for (size_t row = 0; row < lookback.host_segments().size(); ++row) {
    candidates.firsts.push_back(lookback.whole().keys.boundaries[lookback.host_segments()[row]]);
    candidates.counts.push_back(lookback.host_positions()[row] + 1);
  }
  return candidates;
}

/// The keys of a CP rank's segments, and the first one's row among those of all ranks.
std::pair<ops::Segments, int64_t> keys_of_shard(const ops::Batch& batch, int64_t cp_rank) {
  const int64_t first_row = cp_rank * batch.segments.rows();
  const int64_t first_key =
      *std::prev(std::ranges::upper_bound(batch.shard->whole.segments.boundaries, first_row));
  std::vector<int32_t> edges = batch.segments.boundaries;
  for (int32_t& edge : std::span(edges).subspan(1)) {
    edge += static_cast<int32_t>(first_row - first_key);
  }
  return {{std::move(edges), batch.tokens.device()}, first_key};
}

}  // namespace

Mla::Mla(const LayerContext& context, const std::string& name, const MlaOptions& options)
    : options_(options),
      heads_(context.share_of(options.heads, "attention heads")),
      cp_(context.mesh.cp),
      input_(declare_latents(context, name, options)),
      key_norm_(context, name + ".kv_a_layernorm", options.key_rank, {kEps}),
      queries_(declare_queries(context, name, options)),
      expansion_(context, name + ".kv_b_proj",
                 {options.heads, options.plain_width + options.value_width, options.key_rank,
                  /*takes_adapter=*/true}),
      output_(Linear::out_of_branch(context, name + ".o_proj", options.heads * options.value_width,
                                    /*bias=*/false)),
      rope_frequencies_(upload(options.rope_frequencies, context.device())),
      cached_keys_(
          context.cache.add_per_token({{options.key_rank + options.rope_width}, context.dtype()})) {
  if (options.query_rank > 0) {
    query_norm_.emplace(context, name + ".q_a_layernorm", options.query_rank,
                        ops::NormOptions{kEps});
  }
  if (options.indexer) {
    indexer_.emplace(context, name + ".indexer", options.query_rank, options.rope_width,
                     *options.indexer);
  }
  context.cache.has_sparse_attention = true;  // a dense layer decodes on the same kernels
}

bool Mla::has_decode_kernels() const {
  const int64_t key_width = options_.key_rank + options_.rope_width;
  return key_width % 8 == 0 && (!options_.indexer || options_.indexer->shape.width % 8 == 0);
}

Tensor Mla::absorbed_queries(const Heads& heads) const {
  const GroupedLinear::Part back = {{0, options_.plain_width}, /*transposed=*/true};
  const Tensors parts =
      heads.queries.split_with_sizes({options_.plain_width, options_.rope_width}, 2);
  return at::cat({expansion_.forward(parts[0], back), parts[1]}, 2);
}

/// With a `student`, the indexer learns from this attention.
Tensor Mla::attend_to_picks(const Heads& heads, const Tensor& picks, const ops::Batch& batch,
                            const ops::IndexInputs* student) const {
  auto [mixed, attention] =
      ops::sparse_attention(absorbed_queries(heads), {heads.keys, {}, picks}, {},
                            {options_.key_rank, options_.scale, student != nullptr});
  if (student != nullptr && indexer_) {
    mixed =
        indexer_->attach_loss(mixed, *student, picks, attention.narrow(1, 0, picks.size(1)), batch);
  }
  return expansion_.forward(mixed, {{options_.plain_width, options_.value_width}});
}

/// Every query picks all of its past. Those lists are long, so a few queries go at a time.
Tensor Mla::attend_absorbed(const Heads& heads, const Lookback& lookback) const {
  const ops::Candidates past = earlier_tokens(lookback);
  if (past.are_padded()) {
    return attend_to_picks(heads, past.rows, lookback.whole(), nullptr);
  }
  const int64_t rows = std::ssize(past.counts);
  const int64_t step = ceil_div(kMostListedKeys, past.most());
  Tensors outputs;
  for (int64_t first = 0; first < rows; first += step) {
    const ops::QueryTile own = {first, std::min(step, rows - first)};
    const auto part = [&](const std::vector<int32_t>& all) {
      return std::vector(all.begin() + own.first, all.begin() + own.first + own.count);
    };
    const ops::Candidates listed = {past.rows, part(past.firsts), part(past.counts)};
    outputs.push_back(
        attend_to_picks({own(heads.queries), heads.keys}, listed.all(), lookback.whole(), nullptr));
  }
  return at::cat(outputs);
}

Tensor Mla::attend_expanded(const Heads& heads, const ops::Batch& batch) const {
  ops::Segments keys = batch.keys;
  Tensor latents = heads.keys;
  if (batch.shard) {
    int64_t first_key = 0;
    std::tie(keys, first_key) = keys_of_shard(batch, cp_.rank());
    latents = latents.narrow(0, first_key, keys.rows());
  } else if (batch.key_rows.defined() || batch.cache_rows.defined()) {
    latents = ops::take_rows(
        latents, batch.key_rows.defined() ? batch.key_rows.indices() : batch.cache_rows);
  }
  const Tensors parts = latents.split_with_sizes({options_.key_rank, options_.rope_width}, 1);
  const Tensors expanded = expansion_.forward_shared(parts[0]).split_with_sizes(
      {options_.plain_width, options_.value_width}, 2);
  return ops::packed_attention(
      heads.queries, at::cat({expanded[0], parts[1].unsqueeze(1).expand({-1, heads_, -1})}, 2),
      expanded[1], batch.segments, keys, options_.scale);
}

Tensor Mla::forward(BranchEnds& ends, const ops::Batch& batch, const Cache* cache) const {
  const Lookback lookback(batch, cp_);
  const ops::RopeRotation rope(lookback.positions(), rope_frequencies_, options_.rope_magnitude);
  const Tensors parts = ends.enter(input_).split_with_sizes(
      {options_.query_rank, options_.key_rank, options_.rope_width}, 1);
  const Tensor latent = query_norm_ ? query_norm_->forward(parts[0]).normed : ends.normed();
  const Tensor own_keys =
      at::cat({key_norm_.forward(parts[1]).normed, rope.of_last_pairs(parts[2])}, 1);
  const Heads heads = {rope.of_last_pairs(queries_.forward(latent).unflatten(1, {heads_, -1})),
                       lookback.table_with(own_keys, cache, cached_keys_)};
  Tensor values;
  if (indexer_) {
    const bool teaches = indexer_->learns(batch);
    ops::IndexInputs index;
    {
      const at::AutoGradMode grad_mode(teaches);
      index = indexer_->all_inputs(ends.normed(), latent, rope, lookback, cache);
    }
    const Tensor picks = indexer_->pick(index, earlier_tokens(lookback));
    if (options_.shared_picks) {
      batch.shared_picks[*options_.shared_picks] = picks.to(at::kInt);
    }
    values = attend_to_picks(heads, picks, batch, teaches ? &index : nullptr);
  } else if (options_.shared_picks) {
    values = attend_to_picks(heads, batch.shared_picks.at(*options_.shared_picks), batch, nullptr);
  } else if (batch.is_decode_step() ||
             (cache != nullptr && batch.keys.rows() > kMostExpandedKeys * latent.size(0))) {
    values = attend_absorbed(heads, lookback);
  } else {
    values = attend_expanded(heads, batch);
  }
  return ends.leave(output_, values.flatten(1));
}

BranchCosts Mla::costs() const {
  const int64_t key_width = options_.key_rank + options_.rope_width;
  const int64_t query_width = options_.plain_width + options_.rope_width;
  if (options_.top_k == 0) {
    // Under CP the last rank may expand the keys of all ranks.
    const int64_t width = std::max(query_width, options_.value_width);
    const int64_t per_head =
        2 * (1 + cp_.size()) * width + (width > options_.value_width ? options_.value_width : 0);
    return {
        .kept_values = heads_ * per_head + 2 * options_.query_rank + (1 + cp_.size()) * key_width,
        .key_products = 2 * heads_ * width,
        .gathered_values = key_width};
  }
  const int64_t per_head = query_width + key_width + options_.key_rank + options_.value_width;
  return {.kept_values = heads_ * per_head + 2 * options_.query_rank + (1 + cp_.size()) * key_width,
          .kept_bytes = 4 * options_.top_k,
          .key_products = heads_ * (key_width + options_.key_rank),
          .most_keys = options_.top_k,
          .gathered_values = key_width,
          .gathered_forward_values = options_.indexer ? options_.indexer->shape.width : 0};
}

}  // namespace inphase
