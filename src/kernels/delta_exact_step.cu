// A decode step that matches the chunked kernels bit for bit. A block takes one value head of one
// sequence, appends the token to its open chunk, and reruns the plan and the scan on that chunk.
// Only the new token's query is loaded, and only its output is kept.

#include "kernels/delta_plan.cuh"
#include "kernels/delta_step.cuh"

namespace inphase::kernels {
namespace {

constexpr int kThreads = kWarpgroup;
constexpr int kStateValues = kDeltaWidth * kDeltaWidth;
constexpr float kQueryScale = 0.08838834764831845F;  // one over the root of the width
static_assert(kThreads == kDeltaWidth, "a thread takes each column of the token");

struct PlanPanels {
  Panel solve[2];
  Panel scores;
};

/// Three of these exactly fill a Hopper SM's shared memory.
struct Storage {
  QueriesAndKeys inputs;
  Panel values[kHalves];
  union {
    Overlap overlap;
    PlanPanels plan;
  };
  ChunkGates gates;
  alignas(16) Bf16 mixed[kDeltaWidth];
};

__device__ Bf16* as_bf16(uint16_t* values) {
  return reinterpret_cast<Bf16*>(values);
}

/// A quarter of a float32 state: 64 value columns by 64 key columns.
template <typename T>
__device__ T* quarter_of(T* state, int half, int key_half) {
  const int offset = (half * kDeltaWidth + key_half) * kTile;
  return state + offset;
}

/// The bfloat16 state, stored in the layout of the threads' MMA fragments.
struct RoundedState {
  static constexpr int kPieces = sizeof(Operand) / sizeof(uint4);
  uint4 pieces[kHalves][kHalves][kPieces][kThreads];

  __device__ static RoundedState& of(OpenChunk& open) {
    return *reinterpret_cast<RoundedState*>(open.state);
  }

  __device__ Operand load(int half, int key_half) const {
    uint4 own[kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      own[i] = pieces[half][key_half][i][threadIdx.x];
    }
    Operand operand;
    memcpy(&operand, own, sizeof(operand));
    return operand;
  }

  __device__ void store(int half, int key_half, const Tile& quarter) {
    const Operand operand = to_operand(quarter);
    uint4 own[kPieces];
    memcpy(own, &operand, sizeof(operand));
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      pieces[half][key_half][i][threadIdx.x] = own[i];
    }
  }
};
static_assert(sizeof(RoundedState) == sizeof(OpenChunk::state));

/// Starts to fetch the `rows` tokens that earlier steps left. The other rows, and q, are zeros.
__device__ void fetch_open_chunk(Storage& shared, OpenChunk& open, int rows) {
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const int column = half * kTile;
    const Bf16* keys = as_bf16(open.keys[0]) + column;
    fetch_rows<kThreads>(shared.inputs.q[half], keys, kDeltaWidth, 0);
    fetch_rows<kThreads>(shared.inputs.k[half], keys, kDeltaWidth, rows);
    fetch_rows<kThreads>(shared.values[half], as_bf16(open.values[0]) + column, kDeltaWidth, rows);
  }
  end_fetch_group();
  constexpr int kLineValues = 64;
  for (int first = threadIdx.x * kLineValues; first < kStateValues;
       first += kThreads * kLineValues) {
    prefetch(open.state + first);
  }
}

/// Stores the token as row `entry` of the chunk, in shared memory and in the cache.
__device__ void add_token(Storage& shared, OpenChunk& open, const StepToken& token, int entry) {
  const int column = threadIdx.x;
  const float g = token.g();
  const float beta = token.beta();
  const ConvColumn convs[] = {token.prepare_conv(token.query_start() + column),
                              token.prepare_conv(token.key_start() + column),
                              token.prepare_conv(token.value_start() + column)};
  const Bf16 inputs[] = {token.input(convs[0]), token.input(convs[1]), token.input(convs[2])};
  const Bf16 q = token.convolve(convs[0], inputs[0]);
  const Bf16 k = token.convolve(convs[1], inputs[1]);
  const Bf16 v = token.convolve(convs[2], inputs[2]);
  if (warp_id() == 0) {
    set_gates(
        shared.gates, entry + 1, [&](int row) { return row < entry ? open.g[row] : g; },
        [&](int row) { return row < entry ? open.beta[row] : beta; });
  }
  await_fetches();

  const int half = column / kTile;
  *shared.inputs.q[half].at(entry, column % kTile) = q;
  *shared.inputs.k[half].at(entry, column % kTile) = k;
  *shared.values[half].at(entry, column % kTile) = v;
  publish_shared();

  as_bf16(open.keys[entry])[column] = k;
  as_bf16(open.values[entry])[column] = v;
  if (column == 0) {
    open.g[entry] = g;
    open.beta[entry] = beta;
  }
}

template <typename Mma>
__device__ void plan_open_chunk(Storage& shared) {
  const PlanOperands made =
      make_plan<Mma>(shared.inputs, kQueryScale, /*normalize=*/true, shared.gates, shared.overlap);
  __syncthreads();
  store_operand(shared.plan.scores, made.scores);
  store_operand(shared.plan.solve[0], made.solve[0]);
  store_operand(shared.plan.solve[1], made.solve[1]);
  publish_shared();
}

/// Puts 64 value columns of the token's output in `shared.mixed`, and returns N.
template <typename Mma>
__device__ Tile read_half(Storage& shared, const RoundedState& rounded, int half, int entry) {
  const Operand state[kHalves] = {rounded.load(half, 0), rounded.load(half, 1)};
  Tile recalled;
  Tile output;
  set_row_products<Mma>(recalled, state, shared.inputs.k);
  set_row_products<Mma>(output, state, shared.inputs.q);
  const Operand values = load_transposed(shared.values[half]);
  Mma::wait(recalled, output);

  Tile written;
  start_written<Mma>(written, values, recalled, shared.gates, shared.plan.solve);
  scale_columns(output, shared.gates.query_reads);
  Mma::wait(written);
  Mma::add(output, to_operand(written), Transposed{shared.plan.scores});
  Mma::wait(output);
#pragma unroll
  for (int i = 0; i < Tile::kSize; ++i) {
    if (Tile::column(i) == entry) {
      shared.mixed[half * kTile + Tile::row(i)] = output[i];
    }
  }
  return written;
}

/// Applies the chunk, which is now full, to 64 value columns of the state.
template <typename Mma>
__device__ void close_half(const Storage& shared, const Tile& written, int half, float* state,
                           RoundedState& rounded) {
  const Operand lasting = lasting_writes(written, shared.gates);
#pragma unroll
  for (int key_half = 0; key_half < kHalves; ++key_half) {
    Tile quarter = load_tile(quarter_of(state, half, key_half), kDeltaWidth);
    scale(quarter, shared.gates.chunk_decay());
    Mma::add(quarter, lasting, shared.inputs.k[key_half]);
    Mma::wait(quarter);
    store_tile(quarter_of(state, half, key_half), kDeltaWidth, quarter);
    rounded.store(half, key_half, quarter);
  }
}

template <typename Mma>
__global__ void __launch_bounds__(kThreads, 3)
    exact_step_kernel(const __grid_constant__ DeltaStep op, OpenChunk* chunks, Output output) {
  Storage& shared = shared_storage<Storage>();
  const StepToken token(op);
  const int first_column = token.head * kDeltaWidth;
  Bf16* result = output.row(token.row) + first_column;
  if (token.position < 0) {
    wait_for_earlier_kernels();
    result[threadIdx.x] = 0.0F;
    return;
  }
  OpenChunk& open = chunks[token.cache_index];
  const int entry = token.position % kTile;
  fetch_open_chunk(shared, open, entry);
  wait_for_earlier_kernels();
  add_token(shared, open, token, entry);
  plan_open_chunk<Mma>(shared);

  const int column = threadIdx.x % kHeadLanes * 8;
  const Packed<8> z = load_packed(token.z() + column);
#pragma unroll 1
  for (int half = 0; half < kHalves; ++half) {
    const Tile written = read_half<Mma>(shared, RoundedState::of(open), half, entry);
    if (entry == kTile - 1) {
      close_half<Mma>(shared, written, half, op.states + token.cache_index * kStateValues,
                      RoundedState::of(open));
    }
  }
  __syncthreads();
  if (warp_id() == 0) {
    const Floats<8> normed = gated_norm(load(shared.mixed + column), z.unpack(),
                                        load(op.norm + column), op.eps, op.sigmoid_gate);
    if (lane_id() < kHeadLanes) {
      store(result + column, normed);
    }
  }
}

/// A block takes one value head of one segment.
__global__ void keep_open_chunks_kernel(PrefilledSegments op, OpenChunk* chunks) {
  wait_for_earlier_kernels();
  const int segment = blockIdx.x / op.value_heads;
  const int head = blockIdx.x % op.value_heads;
  const int end = op.boundaries[segment + 1];
  const int rows = (end - op.boundaries[segment]) % kTile;
  OpenChunk& open = chunks[int64_t{op.slots[segment]} * op.value_heads + head];

  const int column = threadIdx.x;
  const int key_column = head / (op.value_heads / op.key_heads) * kDeltaWidth + column;
  for (int entry = 0; entry < rows; ++entry) {
    const int64_t row = end - rows + entry;
    as_bf16(open.keys[entry])[column] = op.k.row(row)[key_column];
    as_bf16(open.values[entry])[column] = op.v.row(row)[head * kDeltaWidth + column];
  }
  if (const int entry = threadIdx.x; entry < rows) {
    const int64_t index = int64_t{end - rows + entry} * op.value_heads + head;
    open.g[entry] = op.g[index];
    open.beta[entry] = op.beta[index];
  }
  const float* state = op.states + int64_t{blockIdx.x} * kStateValues;
  for (int half = 0; half < kHalves; ++half) {
    for (int key_half = 0; key_half < kHalves; ++key_half) {
      RoundedState::of(open).store(half, key_half,
                                   load_tile(quarter_of(state, half, key_half), kDeltaWidth));
    }
  }
}

}  // namespace

void exact_delta_step(const DeltaStep& op, OpenChunk* open, Output output, cudaStream_t stream) {
  launch(use_hopper_kernels() ? exact_step_kernel<HopperMma> : exact_step_kernel<PortableMma>,
         {dim3(op.rows * op.value_heads), kThreads, shared_bytes<Storage>()}, stream, op, open,
         output);
}

void keep_open_chunks(const PrefilledSegments& op, OpenChunk* open, cudaStream_t stream) {
  launch(keep_open_chunks_kernel, {dim3(op.count * op.value_heads), kThreads}, stream, op, open);
}

}  // namespace inphase::kernels
