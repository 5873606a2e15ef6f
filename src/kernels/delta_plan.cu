// The delta rule's first kernel: a block makes the ChunkPlan of one chunk and value head.

#include "kernels/delta_chunk.cuh"

namespace inphase::kernels {
namespace {

constexpr int kThreads = kWarpgroup;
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

/// Forward substitution in float32, which stays accurate when keys repeat. A lane solves for one
/// column of T, starting at kFirst because T is zero above its diagonal.
template <int kFirst>
__device__ void solve_columns(const float* overlap, const ChunkGates& gates, StoredPanel& solve) {
  const int column = kFirst + lane_id();
  const float beta = gates.beta[column];
  float x[kTile] = {};
#pragma unroll
  for (int row = kFirst; row < kTile; ++row) {
    Floats<2> sums = {row == column ? beta : 0.0F, 0.0F};
#pragma unroll
    for (int first = kFirst; first < row; first += 4) {
      const Floats<4> weights = load<4>(overlap + row * kOverlapStride + first);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < row) {
          sums[i % 2] -= weights[i] * x[first + i];
        }
      }
    }
    x[row] = sums[0] + sums[1];
  }
#pragma unroll
  for (int row = 0; row < kTile; row += 8) {
    Floats<8> piece;
    memcpy(&piece, x + row, sizeof(piece));
    store(solve.at(column, row), piece);
  }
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
  __syncthreads();

  // The roles rotate, or the long solves of all blocks would queue at one warp scheduler.
  const int role = (warp_id() + blockIdx.x + blockIdx.x / 128) % 4;
  if (role == 0) {
    solve_columns<0>(shared.overlap, gates, plan.solve);
  } else if (role == 1) {
    solve_columns<kWarp>(shared.overlap, gates, plan.solve);
  } else if (role == 2) {
    for (int piece = lane_id(); piece < sizeof(ChunkGates) / sizeof(uint4); piece += kWarp) {
      reinterpret_cast<uint4*>(&plan.gates)[piece] = reinterpret_cast<const uint4*>(&gates)[piece];
    }
  }
}

}  // namespace

void plan_chunks(const DeltaRule& op, const DeltaRuleForward& pass, cudaStream_t stream) {
  launch(use_hopper_kernels() ? plan_chunks_kernel<HopperMma> : plan_chunks_kernel<PortableMma>,
         {dim3(op.chunk_count * op.value_heads), kThreads, shared_bytes<Storage>()}, stream, op,
         pass);
}

}  // namespace inphase::kernels
