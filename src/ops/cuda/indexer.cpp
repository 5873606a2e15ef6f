#include "ops/indexer.h"

#include "core/device.h"
#include "kernels/index_scores.h"
#include "ops/cuda/views.h"

namespace inphase::ops::cuda {
namespace {

/// Neighbouring queries share a block if their candidates start at the same place.
std::vector<kernels::IndexBlock> blocks_of(const Candidates& candidates, QueryTile tile) {
  std::vector<kernels::IndexBlock> blocks;
  for (int query = narrow_int(tile.first); query < tile.first + tile.count; ++query) {
    if (blocks.empty() || blocks.back().queries == kernels::kIndexBlockQueries ||
        blocks.back().first_candidate != candidates.firsts[query]) {
      blocks.push_back({.first_query = query, .first_candidate = candidates.firsts[query]});
    }
    ++blocks.back().queries;
    blocks.back().candidates = std::max(blocks.back().candidates, candidates.counts[query]);
  }
  return blocks;
}

/// `blocks` is int32 [blocks, 4], the fields of an IndexBlock.
Tensor score_blocks(const IndexInputs& inputs, const Tensor& rows, const Tensor& blocks,
                    QueryTile tile, int64_t width) {
  Tensor scores = empty(inputs.weights, {tile.count, width});
  const kernels::IndexScores op = {
      .queries = input(inputs.queries.flatten(0, 1)),
      .weights = pointer(inputs.weights),
      .keys = input(inputs.keys),
      .candidates = pointer<int32_t>(rows),
      .blocks = reinterpret_cast<const kernels::IndexBlock*>(pointer<int32_t>(blocks)),
      .block_count = narrow_int(blocks.size(0)),
      .width = narrow_int(inputs.keys.size(1)),
      .first_query = narrow_int(tile.first),
      .most_candidates = narrow_int(width),
  };
  kernels::score_candidates(op, pointer(scores), stream());
  return scores;
}

}  // namespace

Tensor score_candidates(const IndexInputs& inputs, const Candidates& candidates, QueryTile tile,
                        int64_t width) {
  std::vector<kernels::IndexBlock> blocks = blocks_of(candidates, tile);
  const Tensor on_device =
      upload(at::from_blob(blocks.data(), {std::ssize(blocks), 4}, at::kInt), inputs.keys.device());
  return score_blocks(inputs, candidates.rows, on_device, tile, width);
}

Tensor score_padded_candidates(const IndexInputs& inputs, const Tensor& rows) {
  const Tensor queries = at::arange(rows.size(0), rows.options());
  const Tensor counts = (rows >= 0).sum(1, /*keepdim=*/false, at::kInt);
  const Tensor blocks =
      at::stack({queries, at::ones_like(queries), queries * rows.size(1), counts}, 1);
  return score_blocks(inputs, rows, blocks, {0, rows.size(0)}, rows.size(1));
}

}  // namespace inphase::ops::cuda
