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

}  // namespace

Tensor score_candidates(const IndexInputs& inputs, const Candidates& candidates, QueryTile tile,
                        int64_t width) {
  std::vector<kernels::IndexBlock> blocks = blocks_of(candidates, tile);
  const Tensor on_device =
      upload(at::from_blob(blocks.data(), {std::ssize(blocks), 4}, at::kInt), inputs.keys.device());
  Tensor scores = empty(inputs.weights, {tile.count, width});
  const kernels::IndexScores op = {
      .queries = input(inputs.queries.flatten(0, 1)),
      .weights = pointer(inputs.weights),
      .keys = input(inputs.keys),
      .candidates = pointer<int32_t>(candidates.rows),
      .blocks = reinterpret_cast<const kernels::IndexBlock*>(pointer<int32_t>(on_device)),
      .block_count = narrow_int(std::ssize(blocks)),
      .width = narrow_int(inputs.keys.size(1)),
      .first_query = narrow_int(tile.first),
      .most_candidates = narrow_int(width),
  };
  kernels::score_candidates(op, pointer(scores), stream());
  return scores;
}

}  // namespace inphase::ops::cuda
