#pragma once

#include "kernels/delta_chunk.cuh"

// Computes a ChunkPlan with one warpgroup. No row's results depend on a later row, bit for bit, so
// a decode step can plan a partial chunk.
namespace inphase::kernels {

inline constexpr int kBlock = 16;
inline constexpr int kOverlapStride = kTile + 8;  // padding avoids bank conflicts

/// Room for strictly_lower(beta K K' * D).
using Overlap = float[kTile * kOverlapStride];

// The gradient of beta is found by dividing by its square, so beta is kept this far from zero.
inline constexpr float kLeastBeta = 1e-10F;

/// Run by one warp, with two rows a lane. `g(row)` and `beta(row)` are called only below `rows`.
template <typename G, typename Beta>
__device__ void set_gates(ChunkGates& gates, int rows, G g, Beta beta) {
  Floats<2> steps;
  const int first = 2 * lane_id();
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = first + i;
    steps[i] = row < rows ? g(row) : 0.0F;
    const float strength = row < rows ? beta(row) : 0.0F;
    gates.beta[row] = row < rows && fabsf(strength) < kLeastBeta ? kLeastBeta : strength;
  }
  const float through_pair = warp_running_sum(steps[0] + steps[1]);
  const float before = __shfl_up_sync(kAllLanes, through_pair, 1);
  gates.log_decay[first] = (lane_id() > 0 ? before : 0.0F) + steps[0];
  gates.log_decay[first + 1] = through_pair;
}

__device__ inline float inverse_norm(const Panel (&halves)[kHalves], int row) {
  float squares = 0;
#pragma unroll
  for (int column = 0; column < kDeltaWidth; column += 8) {
    const Floats<8> x = load(halves[column / kTile].at(row, column % kTile));
    squares += dot(x, x);
  }
  return rsqrtf(squares + 1e-6F);
}

/// Half of the threads take a row of q each, and the others a row of k.
__device__ inline void fill_scales(const QueriesAndKeys& inputs, float scale, bool normalize,
                                   ChunkGates& gates) {
  const int row = threadIdx.x % kTile;
  const bool is_query = threadIdx.x < kTile;
  const float inverse = normalize ? inverse_norm(is_query ? inputs.q : inputs.k, row) : 1.0F;
  const float unit = gates.beta[row] != 0 ? inverse : 0.0F;
  const float log_decay = gates.log_decay[row];
  if (is_query) {
    gates.query_scale[row] = scale * unit;
    gates.query_reads[row] = scale * unit * exp_fast(log_decay);
  } else {
    gates.key_scale[row] = unit;
    gates.key_reads[row] = unit * exp_fast(log_decay);
    gates.key_writes[row] = unit * exp_fast(gates.log_decay[kTile - 1] - log_decay);
  }
}

// The inverse comes from forward substitution in 16x16 blocks, which stays accurate when keys
// repeat.

__device__ inline float* block_at(float* overlap, int block_row, int block_column) {
  return overlap + block_row * kBlock * kOverlapStride + block_column * kBlock;
}

/// Each warp replaces its diagonal block B by inverse(I + B), with a column for each lane.
__device__ inline void invert_diagonal_block(float* overlap) {
  float* block = block_at(overlap, warp_id(), warp_id());
  const int column = lane_id() % kBlock;
  float x[kBlock];
  __syncwarp();
#pragma unroll
  for (int row = 0; row < kBlock; ++row) {
    const Floats<kBlock> weights = load<kBlock>(block + row * kOverlapStride);
    x[row] = row == column ? 1.0F : 0.0F;
#pragma unroll
    for (int i = 0; i < row; ++i) {
      x[row] = fmaf(-weights[i], x[i], x[row]);
    }
  }
  __syncwarp();
#pragma unroll
  for (int row = 0; row < kBlock; ++row) {
    if (lane_id() < kBlock) {
      block[row * kOverlapStride + column] = x[row];
    }
  }
}

/// sum += left * block', for 16x16 parts of a Tile.
__device__ inline void add_block_product(float* sum, const float* left, const float* block) {
  const float* own = block + lane_id() / 4 * kOverlapStride + lane_id() % 4 * 2;
#pragma unroll
  for (int inner = 0; inner < 2; ++inner) {
#pragma unroll
    for (int outer = 0; outer < 2; ++outer) {
      const auto right =
          *reinterpret_cast<const float2*>(own + 8 * (outer * kOverlapStride + inner));
      mma_16x8x8_precise(sum + 4 * outer, left + 4 * inner, right);
    }
  }
}

/// The transpose of T. Each warp finds its own rows, block by block from the diagonal on.
__device__ inline Tile solve_transposed(float* overlap, const ChunkGates& gates) {
  constexpr int kBlockValues = 8;
  Tile solve = {};
#pragma unroll
  for (int block = 0; block < kTile / kBlock; ++block) {
    if (block < warp_id()) {
      continue;
    }
    float rest[kBlockValues] = {};
#pragma unroll
    for (int earlier = 0; earlier < block; ++earlier) {
      add_block_product(rest, solve.values + earlier * kBlockValues,
                        block_at(overlap, block, earlier));
    }
#pragma unroll
    for (int i = 0; i < kBlockValues; ++i) {
      const int index = block * kBlockValues + i;
      rest[i] =
          (Tile::row(index) == Tile::column(index) ? gates.beta[Tile::row(index)] : 0.0F) - rest[i];
    }
    add_block_product(solve.values + block * kBlockValues, rest, block_at(overlap, block, block));
  }
  return solve;
}

/// The matrices of a ChunkPlan, in registers.
struct PlanOperands {
  Operand solve[2];
  Operand scores;
};

/// Completes `gates`, which `set_gates` began. `room` may alias `inputs`.
template <typename Mma>
__device__ PlanOperands make_plan(const QueriesAndKeys& inputs, float scale, bool normalize,
                                  ChunkGates& gates, Overlap& room) {
  Tile scores;
  Tile overlap;
  set_row_products<Mma>(scores, inputs.q, inputs.k);
  set_row_products<Mma>(overlap, inputs.k, inputs.k);
  Mma::wait(scores, overlap);
  fill_scales(inputs, scale, normalize, gates);
  __syncthreads();

  // The solver never reads the overlap's diagonal, so both share one mask.
#pragma unroll
  for (int i = 0; i < Tile::kSize; ++i) {
    const int row = Tile::row(i);
    const float towards_key = gates.pair_decay<0>(i) * at_column(gates.key_scale, i);
    scores[i] *= gates.query_scale[row] * towards_key;
    overlap[i] *= gates.beta[row] * gates.key_scale[row] * towards_key;
  }
  PlanOperands plan;
  plan.scores = to_operand(scores);
  store_tile(room, kOverlapStride, overlap);
  invert_diagonal_block(room);
  __syncthreads();

  const Tile solve = solve_transposed(room, gates);
  plan.solve[0] = to_operand(solve);
  plan.solve[1] = make_operand([&](int i) { return solve[i] - plan.solve[0][i]; });
  return plan;
}

}  // namespace inphase::kernels
