// The delta rule's first kernel: a block makes the ChunkPlan of one chunk and value head.

#include "kernels/delta_chunk.cuh"

namespace inphase::kernels {
namespace {

constexpr int kThreads = kWarpgroup;
constexpr int kBlock = 16;
constexpr int kOverlapStride = kTile + 8;  // spreads a tile's rows over the banks

// The gradient of beta is found by dividing by its square, so beta is kept this far from zero.
constexpr float kLeastBeta = 1e-10F;

struct Storage {
  union {
    QueriesAndKeys inputs;
    float overlap[kTile * kOverlapStride];  // strictly_lower(beta K K' * D)
  };
  ChunkGates gates;
};

/// By one warp, with two rows a lane.
__device__ void load_gates(ChunkGates& gates, const float* g, const float* beta, int stride,
                           int rows) {
  Floats<2> steps;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = 2 * lane_id() + i;
    steps[i] = row < rows ? g[row * stride] : 0.0F;
    const float strength = row < rows ? beta[row * stride] : 0.0F;
    gates.beta[row] = row < rows && fabsf(strength) < kLeastBeta ? kLeastBeta : strength;
  }
  const float through_pair = warp_running_sum(steps[0] + steps[1]);
  const float before = __shfl_up_sync(kAllLanes, through_pair, 1);
  gates.log_decay[2 * lane_id()] = (lane_id() > 0 ? before : 0.0F) + steps[0];
  gates.log_decay[2 * lane_id() + 1] = through_pair;
}

__device__ float inverse_norm(const Panel (&halves)[kHalves], int row) {
  float squares = 0;
#pragma unroll
  for (int column = 0; column < kDeltaWidth; column += 8) {
    const Floats<8> x = load(halves[column / kTile].at(row, column % kTile));
    squares += dot(x, x);
  }
  return rsqrtf(squares + 1e-6F);
}

/// Half of the threads take a row of q each, and the others a row of k.
__device__ void fill_scales(const DeltaRule& op, const QueriesAndKeys& inputs, ChunkGates& gates) {
  const int row = threadIdx.x % kTile;
  const bool is_query = threadIdx.x < kTile;
  const float unit = op.normalize ? inverse_norm(is_query ? inputs.q : inputs.k, row) : 1.0F;
  const float log_decay = gates.log_decay[row];
  if (is_query) {
    gates.query_scale[row] = op.scale * unit;
    gates.query_reads[row] = op.scale * unit * exp_fast(log_decay);
  } else {
    gates.key_scale[row] = unit;
    gates.key_reads[row] = unit * exp_fast(log_decay);
    gates.key_writes[row] = unit * exp_fast(gates.log_decay[kTile - 1] - log_decay);
  }
}

// The inverse comes from forward substitution in 16x16 blocks, which stays accurate when keys
// repeat.

__device__ float* block_at(float* overlap, int block_row, int block_column) {
  return overlap + block_row * kBlock * kOverlapStride + block_column * kBlock;
}

/// Each warp replaces its diagonal block B by inverse(I + B), with a column for each lane.
__device__ void invert_diagonal_block(float* overlap) {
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
      x[row] -= weights[i] * x[i];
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
__device__ void add_block_product(float* sum, const float* left, const float* block) {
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
__device__ Tile solve_transposed(float* overlap, const ChunkGates& gates) {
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

template <typename Mma>
__global__ void __launch_bounds__(kThreads, 4)
    plan_chunks_kernel(DeltaRule op, DeltaRuleForward pass) {
  Storage& shared = shared_storage<Storage>();
  ChunkGates& gates = shared.gates;
  const int index = blockIdx.x / op.value_heads;
  const int head = blockIdx.x % op.value_heads;
  const Chunk chunk = op.chunks[index];
  const int rows = chunk.segment_end - chunk.first_row;
  ChunkPlan& plan = of_chunk<ChunkPlan>(op.plans, op, index, head);

  shared.inputs.fetch<kThreads>(op, key_head_of(op, head), chunk.first_row, rows);
  end_fetch_group();
  if (warp_id() == 0) {
    const int64_t first = int64_t{chunk.first_row} * op.value_heads + head;
    load_gates(gates, pass.g + first, pass.beta + first, op.value_heads, rows);
  }
  await_fetches();

  Tile scores;
  Tile overlap;
  set_row_products<Mma>(scores, shared.inputs.q, shared.inputs.k);
  set_row_products<Mma>(overlap, shared.inputs.k, shared.inputs.k);
  Mma::wait(scores, overlap);
  fill_scales(op, shared.inputs, gates);
  __syncthreads();

  // The solver never reads the overlap's diagonal, so both share one mask.
#pragma unroll
  for (int i = 0; i < Tile::kSize; ++i) {
    const int row = Tile::row(i);
    const float towards_key = gates.pair_decay<0>(i) * at_column(gates.key_scale, i);
    scores[i] *= gates.query_scale[row] * towards_key;
    overlap[i] *= gates.beta[row] * gates.key_scale[row] * towards_key;
  }
  store_operand(plan.scores, to_operand(scores));
  store_tile(shared.overlap, kOverlapStride, overlap);
  invert_diagonal_block(shared.overlap);
  __syncthreads();

  const Tile solve = solve_transposed(shared.overlap, gates);
  const Operand rounded = to_operand(solve);
  store_operand(plan.solve[0], rounded);
  store_operand(plan.solve[1], make_operand([&](int i) { return solve[i] - rounded[i]; }));
  if (threadIdx.x < sizeof(ChunkGates) / sizeof(uint4)) {
    reinterpret_cast<uint4*>(&plan.gates)[threadIdx.x] =
        reinterpret_cast<const uint4*>(&gates)[threadIdx.x];
  }
}

}  // namespace

void plan_chunks(const DeltaRule& op, const DeltaRuleForward& pass, cudaStream_t stream) {
  launch(use_hopper_kernels() ? plan_chunks_kernel<HopperMma> : plan_chunks_kernel<PortableMma>,
         {dim3(op.chunk_count * op.value_heads), kThreads, shared_bytes<Storage>()}, stream, op,
         pass);
}

}  // namespace inphase::kernels
