#include "layers/block_indexer.h"

#include "kernels/chunk.h"
#include "ops/rope.h"

namespace inphase {
namespace {

/// In a decode step, only the width of the page table tells.
int64_t longest_sequence(const ops::Batch& batch) {
  if (batch.is_decode_step()) {
    return batch.page_table.size(1) * kernels::kPageTokens;
  }
  return (batch.shard ? batch.shard->whole : batch).keys.max_length;
}

}  // namespace

BlockIndexer::BlockIndexer(const LayerContext& context, const std::string& name,
                           BlockIndexerShape shape, ops::NormOptions norm)
    : shape_(shape),
      cp_(context.mesh.cp.named("cp_keys")),
      projection_(Linear::into_branch(
          context,
          {{name + ".index_qk_proj", (shape.heads + 1) * shape.width, Split::summed_copy()}},
          {.sensitive = true, .fixed = true})),
      query_norm_(context, name + ".q_layernorm", shape.width, norm, /*fixed=*/true),
      key_norm_(context, name + ".k_layernorm", shape.width, norm, /*fixed=*/true),
      table_(context, {shape.ratio, shape.ratio, shape.width, shape.width}) {}

Tensor BlockIndexer::pick(const Tensor& x, const ops::Batch& batch, const Cache* cache,
                          const Tensor& rope_frequencies, float rope_magnitude) const {
  const bool sees_all = longest_sequence(batch) < most_picks();
  if (sees_all && cache == nullptr) {
    return {};
  }
  const at::NoGradGuard no_grad;
  const auto rotated = [&](const Tensor& heads, const Tensor& positions) {
    return ops::RopeRotation(positions, rope_frequencies, rope_magnitude).of_first_halves(heads);
  };
  const auto make_keys = [&](const Tensor& tokens, const Tensor& windows, const Tensor& last) {
    const Tensor means = at::embedding(tokens, windows.clamp_min(0)).mean(1);
    return rotated(key_norm_.forward(means).normed, last - (shape_.ratio - 1));
  };
  const Lookback lookback(batch, cp_);
  const Tensors parts =
      projection_.forward(x).split_with_sizes({shape_.heads * shape_.width, shape_.width}, 1);
  const Tensor keys = table_.update(parts[1].contiguous(), lookback, cache, make_keys);
  if (sees_all) {
    return {};
  }
  const Tensor queries = query_norm_.forward(parts[0].reshape({-1, shape_.width})).normed;
  const ops::IndexInputs inputs = {
      .queries = rotated(queries.view({-1, shape_.heads, shape_.width}), lookback.positions()),
      .weights = at::ones({x.size(0), shape_.heads}, x.options().dtype(at::kFloat)),
      .keys = keys};
  const Tensor blocks = ops::top_k_keys(inputs, table_.visible(lookback), shape_.top_k);
  Tensor picks = table_.tokens_of(blocks, lookback).to(at::kInt);
  if (!batch.shard) {
    return picks;
  }
  return cp_.all_gather(at::constant_pad_nd(picks, {0, most_picks() - picks.size(1)}, -1));
}

void BlockIndexer::add_costs(BranchCosts& costs, int64_t key_heads, int64_t value_bytes) const {
  costs.most_keys = most_picks();
  costs.kept_bytes += 4 * most_picks() * key_heads;
  costs.gathered_forward_values += shape_.width + 4 * most_picks() / value_bytes;
}

}  // namespace inphase
