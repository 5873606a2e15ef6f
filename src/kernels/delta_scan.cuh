#pragma once

#include "kernels/delta_chunk.cuh"

// The arithmetic of the delta rule's two serial kernels, which carry the state forward and its
// gradient backward.
//
// A warpgroup keeps 64 value columns of one head's state in registers, transposed, so that every
// GEMM in the chain has its left operand in registers and needs no exchange between warps. Tiles
// here therefore have a row for each value column, and a column for each token or key column.
namespace inphase::kernels {

/// A warpgroup's view of one chunk in shared memory.
struct ScanInputs {
  const QueriesAndKeys& inputs;
  const ChunkPlan& plan;
  Panel& values;  // holds v or dO, and then stages the result
};

/// The segment, head and value columns of a warpgroup, and the steps that both scans share.
struct Walk {
  /// A block's `groups` warpgroups take neighbouring halves of a head.
  __device__ Walk(const DeltaRule& rule, int groups, int group)
      : op(rule),
        segment(blockIdx.x * groups / kHalves / op.value_heads),
        head(blockIdx.x * groups / kHalves % op.value_heads),
        half(blockIdx.x * groups % kHalves + group),
        begin(op.boundaries[segment]),
        end(op.boundaries[segment + 1]),
        first_chunk(op.first_chunks[segment]) {}

  __device__ int chunks() const { return blocks_for(end - begin, kTile); }
  __device__ int first_row(int chunk) const { return begin + chunk * kTile; }
  __device__ int first_column() const { return head * kDeltaWidth + half * kTile; }

  template <typename T>
  __device__ T& scratch(void* all, int chunk) const {
    return of_chunk<T>(all, op, first_chunk + chunk, head);
  }

  /// Each warp transposes its 16 value columns through its own part of `staging`.
  __device__ void store_result(Output rows, int chunk, const Operand& result,
                               Panel& staging) const {
    store_transposed(staging, result);
    __syncwarp();
    const int column = warp_id() % 4 * 16 + lane_id() % 2 * 8;
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
      const int row = pass * 16 + lane_id() / 2;
      const uint4 piece = *reinterpret_cast<const uint4*>(staging.at(row, column));
      if (first_row(chunk) + row < end) {
        *reinterpret_cast<uint4*>(rows.row(first_row(chunk) + row) + first_column() + column) =
            piece;
      }
    }
  }

  __device__ int64_t state_offset(int64_t index, int key_half) const {
    const int within_head = (half * kDeltaWidth + key_half) * kTile;
    return (index * op.value_heads + head) * kDeltaWidth * kDeltaWidth + within_head;
  }

  __device__ void load_state(Tile (&state)[kHalves], const float* states, int64_t index) const {
#pragma unroll
    for (int i = 0; i < kHalves; ++i) {
      state[i] =
          states != nullptr ? load_tile(states + state_offset(index, i), kDeltaWidth) : Tile{};
    }
  }

  __device__ void store_state(float* states, const Tile (&state)[kHalves]) const {
#pragma unroll
    for (int i = 0; i < kHalves; ++i) {
      if (states != nullptr) {
        store_tile(states + state_offset(segment, i), kDeltaWidth, state[i]);
      }
    }
  }

  __device__ void save_state(void* states, int chunk, const Operand (&state)[kHalves]) const {
#pragma unroll
    for (int i = 0; i < kHalves; ++i) {
      store_operand(scratch<ChunkState>(states, chunk).quarters[half][i], state[i]);
    }
  }

  const DeltaRule& op;
  int segment;
  int head;
  int half;
  int begin;
  int end;
  int first_chunk;
};

/// For each chunk:  N = T (V - key_reads K S);   O = query_reads Q S + P N;
///                  S <- chunk_decay S + K' key_writes N.
class ForwardScan {
 public:
  using Pass = DeltaRuleForward;

  __host__ __device__ static Input values(const Pass& pass) { return pass.v; }
  __device__ static int chunk_of(const Walk& /*walk*/, int item) { return item; }

  __device__ ForwardScan(const Walk& walk, const Pass& pass)
      : walk_(walk),
        pass_(pass),
        closed_chunks_(pass.leave_chunk_open ? (walk.end - walk.begin) / kTile : walk.chunks()) {
    walk.load_state(state_, pass.initial_state,
                    pass.parents != nullptr ? pass.parents[walk.segment] : walk.segment);
  }

  template <typename Mma>
  __device__ void step(int chunk, const ScanInputs& stage) {
    const DeltaRule& op = walk_.op;
    const ChunkGates& gates = stage.plan.gates;
    if (chunk == closed_chunks_) {
      walk_.store_state(pass_.final_state, state_);
    }
    const Operand entry[kHalves] = {to_operand(state_[0]), to_operand(state_[1])};
    Tile recalled;
    Tile output;
    set_row_products<Mma>(recalled, entry, stage.inputs.k);
    set_row_products<Mma>(output, entry, stage.inputs.q);
    if (op.states != nullptr) {
      walk_.save_state(op.states, chunk, entry);
    }
    const Operand values = load_transposed(stage.values);
    Mma::wait(recalled, output);

    Tile written;
    start_written<Mma>(written, values, recalled, gates, stage.plan.solve);
    scale_columns(output, gates.query_reads);
    scale(state_[0], gates.chunk_decay());
    scale(state_[1], gates.chunk_decay());
    Mma::wait(written);

    const Operand rounded = to_operand(written);
    const Operand lasting = lasting_writes(written, gates);
    Mma::add(output, rounded, Transposed{stage.plan.scores});
    Mma::add(state_[0], lasting, stage.inputs.k[0]);
    Mma::add(state_[1], lasting, stage.inputs.k[1]);
    if (op.written != nullptr) {
      store_operand(walk_.scratch<ChunkWritten>(op.written, chunk).halves[walk_.half], rounded);
    }
    Mma::wait(output, state_[0], state_[1]);
    walk_.store_result(pass_.output, chunk, to_operand(output), stage.values);
  }

  __device__ void finish() const {
    if (closed_chunks_ == walk_.chunks()) {
      walk_.store_state(pass_.final_state, state_);
    }
  }

 private:
  const Walk& walk_;
  const Pass& pass_;
  int closed_chunks_;
  Tile state_[kHalves];
};

/// For each chunk, last first, with F the gradient of its exit state:
///   dN = P' dO + key_writes K F;   dV = T' dN;
///   F <- chunk_decay F + Q' query_reads dO - K' key_reads dV.
class BackwardScan {
 public:
  using Pass = DeltaRuleBackward;

  __host__ __device__ static Input values(const Pass& pass) { return pass.d_output; }
  __device__ static int chunk_of(const Walk& walk, int item) { return walk.chunks() - 1 - item; }

  __device__ BackwardScan(const Walk& walk, const Pass& pass) : walk_(walk), pass_(pass) {
    walk.load_state(d_state_, pass.d_final_state, walk.segment);
  }

  template <typename Mma>
  __device__ void step(int chunk, const ScanInputs& stage) {
    const ChunkGates& gates = stage.plan.gates;
    const Operand exit[kHalves] = {to_operand(d_state_[0]), to_operand(d_state_[1])};
    const Operand d_output = load_transposed(stage.values);
    Tile d_written;
    set_row_products<Mma>(d_written, exit, stage.inputs.k);
    walk_.save_state(pass_.d_states, chunk, exit);
    scale(d_state_[0], gates.chunk_decay());
    scale(d_state_[1], gates.chunk_decay());
    Mma::wait(d_written);

    scale_columns(d_written, gates.key_writes);
    Mma::add(d_written, d_output, stage.plan.scores);
    const Operand d_read =
        make_operand([&](int i) { return d_output[i] * at_column(gates.query_reads, i); });
    Mma::wait(d_written);

    const Operand rounded = to_operand(d_written);
    Tile d_values;
    Mma::set(d_values, rounded, Transposed{stage.plan.solve[0]});
    Mma::add(d_values, rounded, Transposed{stage.plan.solve[1]});
    Mma::add(d_state_[0], d_read, stage.inputs.q[0]);
    Mma::add(d_state_[1], d_read, stage.inputs.q[1]);
    Mma::wait(d_values, d_state_[0], d_state_[1]);

    const Operand d_recalled =
        make_operand([&](int i) { return -d_values[i] * at_column(gates.key_reads, i); });
    Mma::add(d_state_[0], d_recalled, stage.inputs.k[0]);
    Mma::add(d_state_[1], d_recalled, stage.inputs.k[1]);
    walk_.store_result(pass_.d_v, chunk, to_operand(d_values), stage.values);
    Mma::wait(d_state_[0], d_state_[1]);
  }

  __device__ void finish() const { walk_.store_state(pass_.d_initial_state, d_state_); }

 private:
  const Walk& walk_;
  const Pass& pass_;
  Tile d_state_[kHalves];
};

}  // namespace inphase::kernels
