// The delta rule's two serial kernels, which carry the state forward and its gradient backward.
//
// A warpgroup keeps 64 value columns of one head's state in registers, transposed, so that every
// product in the chain has its left operand in registers and needs no exchange between warps. Tiles
// here therefore have a row for each value column, and a column for each token or key column.

#include "kernels/delta_chunk.cuh"

namespace inphase::kernels {
namespace {

/// kGroups warpgroups share a block, and with it the fetches of q, k and the plan.
template <typename MmaType, int kGroupCount, int kStageCount>
struct Config {
  using Mma = MmaType;
  static constexpr int kGroups = kGroupCount;
  static constexpr int kStages = kStageCount;
  static constexpr int kThreads = kGroups * kWarpgroup;
  static constexpr int kBlocksPerHead = kHalves / kGroups;

  struct Stage {
    QueriesAndKeys inputs;
    Panel solve[2];
    Panel scores;
    Panel values[kGroups];  // v or the output's gradient; then the result, on its way out
    ChunkGates gates;
  };
  struct Storage {
    Stage stages[kStages];
  };
};

using WholeHeads = Config<HopperMma, 2, 3>;
using HalfHeads = Config<HopperMma, 1, 3>;
using Portable = Config<PortableMma, 1, 1>;

/// The segment, head and value columns of a block, and the steps that both scans share.
template <typename C>
struct Walk {
  using Stage = typename C::Stage;

  __device__ explicit Walk(const DeltaRule& rule)
      : op(rule),
        segment(blockIdx.x / C::kBlocksPerHead / op.value_heads),
        head(blockIdx.x / C::kBlocksPerHead % op.value_heads),
        first_half(blockIdx.x % C::kBlocksPerHead),
        begin(op.boundaries[segment]),
        end(op.boundaries[segment + 1]),
        first_chunk(op.first_chunks[segment]) {}

  __device__ int chunks() const { return blocks_for(end - begin, kTile); }
  __device__ int half() const { return first_half + warpgroup_id(); }
  __device__ int column(int group) const {
    return head * kDeltaWidth + (first_half + group) * kTile;
  }

  template <typename T>
  __device__ T& scratch(void* all, int chunk) const {
    return of_chunk<T>(all, op, first_chunk + chunk, head);
  }

  __device__ void fetch(Stage& stage, int chunk, Input values) const {
    const int row = begin + chunk * kTile;
    const ChunkPlan& plan = scratch<ChunkPlan>(op.plans, chunk);
    stage.inputs.template fetch<C::kThreads>(op, key_head_of(op, head), row, end - row);
    fetch_panel<C::kThreads>(stage.solve[0], plan.solve[0]);
    fetch_panel<C::kThreads>(stage.solve[1], plan.solve[1]);
    fetch_panel<C::kThreads>(stage.scores, plan.scores);
    fetch_struct<C::kThreads>(stage.gates, plan.gates);
#pragma unroll
    for (int group = 0; group < C::kGroups; ++group) {
      fetch_rows<C::kThreads>(stage.values[group], values.row(row) + column(group), values.stride,
                              end - row);
    }
  }

  __device__ void store_result(Stage& stage, int chunk, const Operand& result, Output rows) const {
    const int row = begin + chunk * kTile;
    store_transposed(stage.values[warpgroup_id()], result);
    __syncthreads();
#pragma unroll
    for (int group = 0; group < C::kGroups; ++group) {
      store_rows<C::kThreads>(rows.row(row) + column(group), rows.stride, end - row,
                              stage.values[group]);
    }
  }

  __device__ int64_t state_offset(int key_half) const {
    const int64_t row = (int64_t{segment} * op.value_heads + head) * kDeltaWidth + half() * kTile;
    return row * kDeltaWidth + key_half * kTile;
  }

  __device__ void load_state(Tile (&state)[kHalves], const float* states) const {
#pragma unroll
    for (int i = 0; i < kHalves; ++i) {
      state[i] = states != nullptr ? load_tile(states + state_offset(i), kDeltaWidth) : Tile{};
    }
  }

  __device__ void store_state(float* states, const Tile (&state)[kHalves]) const {
#pragma unroll
    for (int i = 0; i < kHalves; ++i) {
      if (states != nullptr) {
        store_tile(states + state_offset(i), kDeltaWidth, state[i]);
      }
    }
  }

  __device__ void save_state(void* states, int chunk, const Operand (&state)[kHalves]) const {
#pragma unroll
    for (int i = 0; i < kHalves; ++i) {
      store_operand(scratch<ChunkState>(states, chunk).quarters[half()][i], state[i]);
    }
  }

  const DeltaRule& op;
  int segment;
  int head;
  int first_half;
  int begin;
  int end;
  int first_chunk;
};

__device__ void decay(Tile (&state)[kHalves], float factor) {
#pragma unroll
  for (Tile& tile : state) {
    scale(tile, factor);
  }
}

/// For each chunk:  N = T (V - key_reads K S);   O = query_reads Q S + P N;
///                  S <- chunk_decay S + K' key_writes N.
template <typename C>
__global__ void __launch_bounds__(C::kThreads, 1)
    scan_forward_kernel(const __grid_constant__ DeltaRule op, DeltaRuleForward pass) {
  using Mma = typename C::Mma;
  auto& stages = shared_storage<typename C::Storage>().stages;
  const Walk<C> walk(op);
  Tile state[kHalves];
  walk.load_state(state, pass.initial_state);
  const int closed_chunks = pass.leave_chunk_open ? (walk.end - walk.begin) / kTile : walk.chunks();

  const auto fetch = [&](int chunk, int stage) { walk.fetch(stages[stage], chunk, pass.v); };
  const auto work = [&](int chunk, int stage_index) {
    auto& stage = stages[stage_index];
    const ChunkGates& gates = stage.gates;
    if (chunk == closed_chunks) {
      walk.store_state(pass.final_state, state);
    }
    const Operand entry[kHalves] = {to_operand(state[0]), to_operand(state[1])};
    Tile recalled;
    Tile output;
    set_row_products<Mma>(recalled, entry, stage.inputs.k);
    set_row_products<Mma>(output, entry, stage.inputs.q);
    if (op.states != nullptr) {
      walk.save_state(op.states, chunk, entry);
    }
    const Operand values = load_transposed(stage.values[warpgroup_id()]);
    Mma::wait(recalled, output);

    Tile written;
    start_written<Mma>(written, values, recalled, gates, stage.solve);
    scale_columns(output, gates.query_reads);
    decay(state, gates.chunk_decay());
    Mma::wait(written);

    const Operand rounded = to_operand(written);
    const Operand lasting = lasting_writes(written, gates);
    Mma::add(output, rounded, Transposed{stage.scores});
    Mma::add(state[0], lasting, stage.inputs.k[0]);
    Mma::add(state[1], lasting, stage.inputs.k[1]);
    if (op.written != nullptr) {
      store_operand(walk.template scratch<ChunkWritten>(op.written, chunk).halves[walk.half()],
                    rounded);
    }
    Mma::wait(output, state[0], state[1]);
    walk.store_result(stage, chunk, to_operand(output), pass.output);
  };
  run_pipeline<C::kStages>(walk.chunks(), fetch, work);
  if (closed_chunks == walk.chunks()) {
    walk.store_state(pass.final_state, state);
  }
}

/// For each chunk, last first, with F the gradient of its exit state:
///   dN = P' dO + key_writes K F;   dV = T' dN;
///   F <- chunk_decay F + Q' query_reads dO - K' key_reads dV.
template <typename C>
__global__ void __launch_bounds__(C::kThreads, 1)
    scan_backward_kernel(const __grid_constant__ DeltaRule op, DeltaRuleBackward pass) {
  using Mma = typename C::Mma;
  auto& stages = shared_storage<typename C::Storage>().stages;
  const Walk<C> walk(op);
  const int last = walk.chunks() - 1;
  Tile d_state[kHalves];
  walk.load_state(d_state, pass.d_final_state);

  const auto fetch = [&](int item, int stage) {
    walk.fetch(stages[stage], last - item, pass.d_output);
  };
  const auto work = [&](int item, int stage_index) {
    auto& stage = stages[stage_index];
    const ChunkGates& gates = stage.gates;
    const Operand exit[kHalves] = {to_operand(d_state[0]), to_operand(d_state[1])};
    const Operand d_output = load_transposed(stage.values[warpgroup_id()]);
    Tile d_written;
    set_row_products<Mma>(d_written, exit, stage.inputs.k);
    walk.save_state(pass.d_states, last - item, exit);
    decay(d_state, gates.chunk_decay());
    Mma::wait(d_written);

    scale_columns(d_written, gates.key_writes);
    Mma::add(d_written, d_output, stage.scores);
    const Operand d_read =
        make_operand([&](int i) { return d_output[i] * at_column(gates.query_reads, i); });
    Mma::wait(d_written);

    const Operand rounded = to_operand(d_written);
    Tile d_values;
    Mma::set(d_values, rounded, Transposed{stage.solve[0]});
    Mma::add(d_values, rounded, Transposed{stage.solve[1]});
    Mma::add(d_state[0], d_read, stage.inputs.q[0]);
    Mma::add(d_state[1], d_read, stage.inputs.q[1]);
    Mma::wait(d_values, d_state[0], d_state[1]);

    const Operand d_recalled =
        make_operand([&](int i) { return -d_values[i] * at_column(gates.key_reads, i); });
    Mma::add(d_state[0], d_recalled, stage.inputs.k[0]);
    Mma::add(d_state[1], d_recalled, stage.inputs.k[1]);
    walk.store_result(stage, last - item, to_operand(d_values), pass.d_v);
    Mma::wait(d_state[0], d_state[1]);
  };
  run_pipeline<C::kStages>(walk.chunks(), fetch, work);
  walk.store_state(pass.d_initial_state, d_state);
}

/// Calls `start(config, grid)`. Heads are split in two when that puts more multiprocessors to work.
template <typename Start>
void with_config(const DeltaRule& op, Start start) {
  const int heads = op.segment_count * op.value_heads;
  const auto with = [&]<typename C>(C config) {
    start(config,
          Grid{dim3(heads * C::kBlocksPerHead), C::kThreads, shared_bytes<typename C::Storage>()});
  };
  if (!use_hopper_kernels()) {
    with(Portable());
  } else if (2 * heads <= multiprocessor_count()) {
    with(HalfHeads());
  } else {
    with(WholeHeads());
  }
}

}  // namespace

void scan_forward(const DeltaRule& op, const DeltaRuleForward& pass, cudaStream_t stream) {
  with_config(op, [&](auto config, Grid grid) {
    launch(scan_forward_kernel<decltype(config)>, grid, stream, op, pass);
  });
}

void scan_backward(const DeltaRule& op, const DeltaRuleBackward& pass, cudaStream_t stream) {
  with_config(op, [&](auto config, Grid grid) {
    launch(scan_backward_kernel<decltype(config)>, grid, stream, op, pass);
  });
}

void delta_rule_forward(const DeltaRule& op, const DeltaRuleForward& pass, cudaStream_t stream) {
  plan_chunks(op, pass, stream);
  scan_forward(op, pass, stream);
}

void delta_rule_backward(const DeltaRule& op, const DeltaRuleBackward& pass, cudaStream_t stream) {
  scan_backward(op, pass, stream);
  chunk_gradients(op, pass, stream);
}

}  // namespace inphase::kernels
