#pragma once

#include "kernels/delta_chunk.cuh"

// The arithmetic of the delta rule's last kernel. With the states and their gradients known at
// every chunk's edges, the gradients of q, k, g and beta are independent from chunk to chunk.
//
// A block takes one chunk of one key head after another, and sums over its value heads. Each of its
// two warpgroups owns 64 key columns. With X = (dO N') * D and Z = -strictly_lower(dV N') * D, both
// scaled by the norms of their rows and columns:
//   dQ = query_reads dO S' + X K
//   dK = (Z K - key_reads dV S') + (X' Q + Z' K + key_writes N F')
// The first bracket is a key's gradient as a reader of the state, and the second as a writer.
// Raising G at a row scales what the row reads up, and what it writes down, so
//   dG = q . dQ + k . dK_reader - k . dK_writer,
// and the last row's G also scales the whole exit state. Finally beta^2 d_beta = dV . N.
namespace inphase::kernels::delta_grads {

inline constexpr int kThreads = kHalves * kWarpgroup;
inline constexpr int kWarps = kThreads / kWarp;

/// What 64 value columns of one value head contribute.
struct Stage {
  Panel d_output;  // later X
  Panel d_values;  // later Z
  StoredPanel written;
  StoredPanel state[kHalves];
  StoredPanel d_state[kHalves];
  ChunkGates gates;
};

/// The shared memory that persists across pipeline stages.
struct Workspace {
  QueriesAndKeys inputs;
  float row_parts[2][kHalves][kTile];  // each warpgroup's part of two sums over key columns
  float exit_parts[kWarps];
};

/// One value head's gradients, for this warpgroup's key columns.
struct HeadSums {
  Tile pairs;  // dO N' in the first warpgroup, dV N' in the second
  Tile d_query;
  Tile d_reader;
  Tile d_writer;
  float state_dot;  // this thread's part of the sum of S * F
};

struct Place {
  int chunk;
  int key_head;
  int first_row;
  int rows;
};

template <typename Mma>
__device__ void add_value_half(HeadSums& sums, const Stage& stage) {
  const int group = warpgroup_id();
  Mma::add(sums.pairs, group == 0 ? stage.d_output : stage.d_values, stage.written);
  Mma::add(sums.d_query, stage.d_output, stage.state[group]);
  Mma::add(sums.d_reader, stage.d_values, stage.state[group]);
  Mma::add(sums.d_writer, Transposed{stage.written}, stage.d_state[group]);
#pragma unroll
  for (int pass = 0; pass < kPanelPieces / kWarpgroup; ++pass) {
    const int offset = (pass * kWarpgroup + threadIdx.x % kWarpgroup) * 8;
    sums.state_dot +=
        dot(load(stage.state[group].data + offset), load(stage.d_state[group].data + offset));
  }
  Mma::wait(sums.pairs, sums.d_query, sums.d_reader, sums.d_writer);
}

/// Turns the pair products into X and Z in shared memory, and takes d_beta from Z's diagonal.
__device__ inline void share_pairs(const Tile& pairs, Stage& stage, float* d_beta, int stride,
                                   int rows) {
  const ChunkGates& gates = stage.gates;
  const auto scaled = [&](int i) { return pairs[i] * at_column(gates.key_scale, i); };
  if (warpgroup_id() == 0) {
    store_operand(stage.d_output, make_operand([&](int i) {
                    return scaled(i) * gates.query_scale[Tile::row(i)] * gates.pair_decay<0>(i);
                  }));
    return;
  }
  store_operand(stage.d_values, make_operand([&](int i) {
                  return -scaled(i) * gates.key_scale[Tile::row(i)] * gates.pair_decay<1>(i);
                }));
  Floats<2> diagonal = {};
#pragma unroll
  for (int i = 0; i < Tile::kSize; ++i) {
    diagonal[Tile::half(i)] += Tile::row(i) == Tile::column(i) ? pairs[i] : 0.0F;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = Tile::row_of_half(half);
    const float product = warp_reduce(diagonal[half], 4);
    if (lane_id() % 4 == 0 && row < rows) {
      d_beta[row * stride] = __fdividef(product, gates.beta[row] * gates.beta[row]);
    }
  }
}

__device__ inline void scale_rows(Tile& tile, const float* factors, float sign = 1.0F) {
  const Floats<2> own = {sign * factors[Tile::row_of_half(0)],
                         sign * factors[Tile::row_of_half(1)]};
  assign(tile, [&](int i) { return tile[i] * own[Tile::half(i)]; });
}

__device__ inline void share_row_parts(float (&parts)[kHalves][kTile], const Floats<2>& own) {
  if (lane_id() % 4 == 0) {
    parts[warpgroup_id()][Tile::row_of_half(0)] = own[0];
    parts[warpgroup_id()][Tile::row_of_half(1)] = own[1];
  }
}

/// Run by one warp. G is the prefix sum of g, so g's gradient is the suffix sum of G's.
__device__ inline void store_d_g(const float (&d_log_decay)[kHalves][kTile],
                                 const float* exit_parts, float* d_g, int stride, int rows) {
  const int later = kTile - 1 - 2 * lane_id();
  const int earlier = later - 1;
  const float at_exit = warp_reduce(lane_id() < kWarps ? exit_parts[lane_id()] : 0.0F);
  const float own = d_log_decay[0][earlier] + d_log_decay[1][earlier];
  const float sum = at_exit + warp_running_sum(own + d_log_decay[0][later] + d_log_decay[1][later]);
  if (later < rows) {
    d_g[later * stride] = sum - own;
  }
  if (earlier < rows) {
    d_g[earlier * stride] = sum;
  }
}

/// Completes a value head whose two halves have been added, and writes its gates' gradients.
template <typename Mma>
__device__ void finish_head(HeadSums& sums, Workspace& shared, Stage& stage, const DeltaRule& op,
                            const DeltaRuleBackward& pass, const Place& place, int head) {
  const ChunkGates& gates = stage.gates;
  const Panel& q = shared.inputs.q[warpgroup_id()];
  const Panel& k = shared.inputs.k[warpgroup_id()];
  const int64_t first_gate = int64_t{place.first_row} * op.value_heads + head;

  __syncthreads();
  share_pairs(sums.pairs, stage, pass.d_beta + first_gate, op.value_heads, place.rows);
  scale_rows(sums.d_query, gates.query_reads);
  scale_rows(sums.d_reader, gates.key_reads, -1.0F);
  scale_rows(sums.d_writer, gates.key_writes);
  const Operand keys = load_operand(k);
  const Floats<2> to_exit = row_dots(sums.d_writer, keys);
  const float exit_part = warp_reduce(gates.chunk_decay() * sums.state_dot +
                                      (lane_id() % 4 == 0 ? to_exit[0] + to_exit[1] : 0.0F));
  if (lane_id() == 0) {
    shared.exit_parts[warp_id()] = exit_part;
  }
  publish_shared();

  const Panel& x = stage.d_output;
  const Panel& z = stage.d_values;
  Mma::add(sums.d_query, x, k);
  Mma::add(sums.d_reader, z, k);
  Mma::add(sums.d_writer, Transposed{x}, q);
  Mma::add(sums.d_writer, Transposed{z}, k);
  Mma::wait(sums.d_query, sums.d_reader, sums.d_writer);

  const Floats<2> by_query = row_dots(sums.d_query, load_operand(q));
  const Floats<2> by_reader = row_dots(sums.d_reader, keys);
  const Floats<2> by_writer = row_dots(sums.d_writer, keys);
  share_row_parts(shared.row_parts[0], {by_query[0] + by_reader[0] - by_writer[0],
                                        by_query[1] + by_reader[1] - by_writer[1]});
  __syncthreads();
  if (warp_id() == 0) {
    store_d_g(shared.row_parts[0], shared.exit_parts, pass.d_g + first_gate, op.value_heads,
              place.rows);
  }
}

/// Overwrites a panel of q or k with its gradient, backpropagating through any L2 normalisation.
__device__ inline void replace_by_gradient(Panel& panel, const Tile& grad, bool normalized,
                                           float (&parts)[kHalves][kTile],
                                           float (&squares)[kHalves][kTile]) {
  const Operand x = load_operand(panel);
  Tile wide;
  assign(wide, [&](int i) { return x[i]; });
  __syncthreads();
  share_row_parts(parts, row_dots(grad, x));
  share_row_parts(squares, row_dots(wide, x));
  __syncthreads();
  Floats<2> along = {};
#pragma unroll
  for (int half = 0; half < 2 && normalized; ++half) {
    const int row = Tile::row_of_half(half);
    along[half] =
        __fdividef(parts[0][row] + parts[1][row], squares[0][row] + squares[1][row] + 1e-6F);
  }
  store_operand(panel, make_operand([&](int i) { return grad[i] - x[i] * along[Tile::half(i)]; }));
}

__device__ inline void store_key_head(Workspace& shared, const Tile& d_q, const Tile& d_k,
                                      const DeltaRule& op, const DeltaRuleBackward& pass,
                                      const Place& place) {
  auto& [q, k] = shared.inputs;
  auto& [parts, squares] = shared.row_parts;
  replace_by_gradient(q[warpgroup_id()], d_q, op.normalize, parts, squares);
  replace_by_gradient(k[warpgroup_id()], d_k, op.normalize, parts, squares);
  __syncthreads();
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const int column = place.key_head * kDeltaWidth + half * kTile;
    store_rows<kThreads>(pass.d_q.row(place.first_row) + column, pass.d_q.stride, place.rows,
                         q[half]);
    store_rows<kThreads>(pass.d_k.row(place.first_row) + column, pass.d_k.stride, place.rows,
                         k[half]);
  }
}

/// A persistent block's work items: for each (chunk, key head), the halves of its value heads.
class Items {
 public:
  __device__ explicit Items(const DeltaRule& op)
      : op_(op), per_place_(op.value_heads / op.key_heads * kHalves) {}

  __device__ int count() const {
    return blocks_for(op_.chunk_count * op_.key_heads - blockIdx.x, gridDim.x) * per_place_;
  }
  __device__ int places_before(int item) const { return item / per_place_; }
  __device__ bool starts_place(int item) const { return item % per_place_ == 0; }

  __device__ Place place(int item) const {
    const int index = blockIdx.x + places_before(item) * gridDim.x;
    const Chunk chunk = op_.chunks[index / op_.key_heads];
    return {index / op_.key_heads, index % op_.key_heads, chunk.first_row,
            chunk.segment_end - chunk.first_row};
  }

  __device__ int head(const Place& place, int item) const {
    return (place.key_head * per_place_ + item % per_place_) / kHalves;
  }

 private:
  const DeltaRule& op_;
  int per_place_;
};

/// The accumulators that a warpgroup carries from item to item.
struct Gradients {
  Tile d_q = {};
  Tile d_k = {};
  HeadSums sums = {};

  /// `await_inputs` is called before q and k are read.
  template <typename Mma, typename Await>
  __device__ void take(int item, Stage& stage, Workspace& shared, const Items& items,
                       const DeltaRule& op, const DeltaRuleBackward& pass, Await await_inputs) {
    add_value_half<Mma>(sums, stage);
    if (item % kHalves < kHalves - 1) {
      return;
    }
    const Place place = items.place(item);
    await_inputs();
    finish_head<Mma>(sums, shared, stage, op, pass, place, items.head(place, item));
    assign(d_q, [&](int i) { return d_q[i] + sums.d_query[i]; });
    assign(d_k, [&](int i) { return d_k[i] + sums.d_reader[i] + sums.d_writer[i]; });
    if (items.starts_place(item + 1)) {
      store_key_head(shared, d_q, d_k, op, pass, place);
      d_q = {};
      d_k = {};
    }
    sums = {};
  }
};

}  // namespace inphase::kernels::delta_grads
