#include "kernels/gathered_gemm.cuh"
#include "kernels/index_scores.h"

namespace inphase::kernels {
namespace {

static_assert(kIndexHeads == kTile && kIndexBlockQueries == kStripTiles);

/// A patch's rows are candidates, and each of its tiles holds one query's heads.
struct CandidateScores {
  static constexpr Major kLeft = Major::kOuter;
  static constexpr Major kRight = Major::kOuter;

  struct Patch : Extent {
    int first_query;
    int first_candidate;  // among those of the block
    const int32_t* candidates;
  };

  __host__ __device__ int down() const { return blocks_for(op.most_candidates, kPatchRows); }

  __device__ Patch patch(int index) const {
    const IndexBlock block = op.blocks[index / down()];
    const int first = index % down() * kPatchRows;
    const Extent extent = {min(block.candidates - first, kPatchRows), block.queries * kIndexHeads,
                           op.width};
    return {extent, block.first_query, first, op.candidates + block.first_candidate + first};
  }

  __device__ int left_source(const Patch& patch, int i) const {
    return __ldg(patch.candidates + i);
  }
  __device__ const Bf16* left_row(const Patch& /*patch*/, int source) const {
    return op.keys.row(source);
  }

  __device__ int right_source(const Patch& patch, int i) const {
    return patch.first_query * kIndexHeads + i;
  }
  __device__ const Bf16* right_row(const Patch& /*patch*/, int source) const {
    return op.queries.row(source);
  }

  __device__ void finish(const Patch& patch, int row, int half, const Strip& products) const {
#pragma unroll
    for (int tile = 0; tile < kStripTiles; ++tile) {
      if (tile * kIndexHeads >= patch.columns) {
        continue;
      }
      const int64_t query = patch.first_query + tile;
      const float* weights = op.weights + query * kIndexHeads;
      float sum = 0;
#pragma unroll
      for (int i = 2 * half; i < Tile::kSize; i += 4) {
        const float2 pair = __ldg(reinterpret_cast<const float2*>(weights + Tile::column(i)));
        sum += fmaxf(products.tiles[tile][i], 0) * pair.x;
        sum += fmaxf(products.tiles[tile][i + 1], 0) * pair.y;
      }
      sum = warp_reduce(sum, 4);
      if (row < patch.rows && lane_id() % 4 == 0) {
        scores[(query - op.first_query) * op.most_candidates + patch.first_candidate + row] = sum;
      }
    }
  }

  IndexScores op;
  float* scores;
};

}  // namespace

void score_candidates(const IndexScores& op, float* scores, cudaStream_t stream) {
  const CandidateScores problem = {op, scores};
  multiply_gathered(problem, int64_t{op.block_count} * problem.down(), stream);
}

}  // namespace inphase::kernels
