// With P the softmax weights, dS = P * (dO V' - dO . O) is the gradient of the scores.
//
// The first kernel gives each chunk of keys a block, which stores dS and accumulates dV = P' dO in
// one warpgroup and dK = dS' Q in the other. The second computes dQ = dS K for each query chunk. At
// this width storing dS costs less than recomputing it, and without atomics it is deterministic.

#include "kernels/wide_attention.cuh"

namespace inphase::kernels {
namespace {

static_assert(sizeof(StoredPanel) == kPairBytes);

struct Arguments {
  PackedAttention op;
  WideAttentionBackward pass;
};

constexpr size_t kKeySharedBytes = 212 * 1024;
constexpr size_t kQuerySharedBytes = 196 * 1024;

#ifdef INPHASE_HOPPER_CODE

constexpr int kKeySlots = 2;
constexpr int kQuerySlots = 4;

/// The transpose of dS, for one pair of chunks.
__device__ StoredPanel& pair_of(const Arguments& args, int64_t index, int head) {
  return static_cast<StoredPanel*>(args.pass.pair_scratch)[index * args.op.query_heads + head];
}

struct KeyStorage {
  HeadPanels keys;
  HeadPanels values;
  HeadPanels queries[kKeySlots];
  HeadPanels d_outputs[kKeySlots];
  uint4 weights[kKeySlots][sizeof(Operand) / sizeof(uint4)][kWarpgroup];  // P', thread to thread
  QueryStats stats[kKeySlots];
  Ring<1, kConsumerThreads> key_ring;
  Ring<kKeySlots, kConsumerThreads> query_ring;  // also guards the stats and the weights
  Ring<kKeySlots, kConsumerThreads> d_output_ring;
  Barrier weights_ready[kKeySlots];
};
static_assert(shared_bytes<KeyStorage>() <= kKeySharedBytes);

__device__ void store_grads(const KeyBlock& block, Output rows, const HeadTiles& sums, float factor,
                            HeadPanels& staging) {
  store_head(rows.row(block.first_row()) + block.key_head * kWideHead, rows.stride, block.rows(),
             sums, {factor, factor}, staging);
}

__device__ void fetch_for_keys(KeyStorage& shared, const Arguments& args, const AttentionMaps& maps,
                               const KeyBlock& block) {
  const Barrier& resident = shared.key_ring.start_filling(0, 2 * sizeof(HeadPanels));
  bulk_fetch(shared.keys, maps.k, block.first_row(), block.key_head * kWideHead, resident);
  bulk_fetch(shared.values, maps.v, block.first_row(), block.key_head * kWideHead, resident);
  const auto* stats = static_cast<const QueryStats*>(args.pass.query_scratch);
  block.for_each_item([&](int item, int query_chunk, int head) {
    const int slot = item % kKeySlots;
    const int row = block.chunk.query_begin + query_chunk * kTile;
    bulk_fetch(shared.d_outputs[slot], maps.d_output, row, head * kWideHead,
               shared.d_output_ring.start_filling(item, sizeof(HeadPanels)));
    const Barrier& barrier =
        shared.query_ring.start_filling(item, sizeof(HeadPanels) + sizeof(QueryStats));
    bulk_fetch(shared.queries[slot], maps.q, row, head * kWideHead, barrier);
    bulk_fetch(shared.stats[slot], stats[scratch_index(args.op, block.chunk, query_chunk, head)],
               barrier);
  });
}

// In the next two functions a tile has a row for each key and a column for each query.

__device__ void sum_value_grads(KeyStorage& shared, const Arguments& args, const KeyBlock& block) {
  const ResidentHead keys(shared.keys);
  HeadTiles d_values = {};
  block.for_each_item([&](int item, int query_chunk, int /*head*/) {
    const int slot = item % kKeySlots;
    shared.query_ring.await(item);
    Tile scores = keys.times(shared.queries[slot]);
    const int lead = block.chunk.past() + (query_chunk - block.chunk.index) * kTile;
    if (lead < kTile - 1) {
      assign(scores,
             [&](int i) { return Tile::row(i) <= Tile::column(i) + lead ? scores[i] : -INFINITY; });
    }
    const Operand weights = make_operand([&](int i) {
      return exp2_fast(scores[i] * kScoreScaleLog2 - at_column(shared.stats[slot].log_sum, i));
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t* four = weights.pairs + 4 * i;
      shared.weights[slot][i][threadIdx.x % kWarpgroup] = {four[0], four[1], four[2], four[3]};
    }
    shared.weights_ready[slot].arrive();
    shared.query_ring.release(item);

    shared.d_output_ring.await(item);
    start_adding(d_values, weights, shared.d_outputs[slot]);
    finish_adding(d_values);
    shared.d_output_ring.release(item);
  });
  store_grads(block, args.pass.d_v, d_values, 1.0F, shared.keys);
}

__device__ void sum_key_grads(KeyStorage& shared, const Arguments& args, const KeyBlock& block) {
  const ResidentHead values(shared.values);
  HeadTiles d_keys = {};
  block.for_each_item([&](int item, int /*query_chunk*/, int head) {
    const int slot = item % kKeySlots;
    shared.d_output_ring.await(item);
    const Tile d_weights = values.times(shared.d_outputs[slot]);
    shared.d_output_ring.release(item);

    shared.query_ring.await(item);
    shared.weights_ready[slot].wait(item / kKeySlots);
    Operand weights;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 four = shared.weights[slot][i][threadIdx.x % kWarpgroup];
      memcpy(weights.pairs + 4 * i, &four, sizeof(four));
    }
    const QueryStats& stats = shared.stats[slot];
    const Operand d_scores = make_operand(
        [&](int i) { return weights[i] * (d_weights[i] - at_column(stats.output_dot, i)); });
    start_adding(d_keys, d_scores, shared.queries[slot]);
    store_operand(pair_of(args, stats.first_pair + block.chunk.index, head), d_scores);
    finish_adding(d_keys);
    shared.query_ring.release(item);
  });
  store_grads(block, args.pass.d_k, d_keys, kScoreScale, shared.values);
}

struct QueryStorage {
  HeadPanels keys[kQuerySlots];
  StoredPanel pairs[kQuerySlots][kConsumers];
  Ring<kQuerySlots, kConsumerThreads> ring;
};
static_assert(shared_bytes<QueryStorage>() <= kQuerySharedBytes);

template <typename Block>
__device__ void fetch_for_queries(QueryStorage& shared, const Arguments& args,
                                  const AttentionMaps& maps, const Block& block) {
  const int count = block.key_chunks();
#pragma unroll 1
  for (int item = 0; item < count; ++item) {
    const int slot = item % kQuerySlots;
    const bool sees[kConsumers] = {item < block.key_chunks(0), item < block.key_chunks(1)};
    const Barrier& barrier = shared.ring.start_filling(
        item, sizeof(HeadPanels) + (int{sees[0]} + int{sees[1]}) * sizeof(StoredPanel));
#pragma unroll
    for (int i = 0; i < kConsumers; ++i) {
      if (sees[i]) {
        bulk_fetch(shared.pairs[slot][i], pair_of(args, block.first_pair(i) + item, block.head(i)),
                   barrier);
      }
    }
    bulk_fetch(shared.keys[slot], maps.k, block.chunk.key_begin + item * kTile, block.key_column,
               barrier);
  }
}

template <typename Block>
__device__ void sum_query_grads(QueryStorage& shared, const Arguments& args, const Block& block) {
  HeadTiles d_queries = {};
  const int own = __shfl_sync(kAllLanes, warpgroup_id(), 0);
  const int count = block.key_chunks(own);
#pragma unroll 1
  for (int item = 0; item < count; ++item) {
    const int slot = item % kQuerySlots;
    shared.ring.await(item);
    start_adding(d_queries, load_transposed(shared.pairs[slot][own]), shared.keys[slot]);
    finish_adding(d_queries);
    shared.ring.release(item);
  }
#pragma unroll 1
  for (int item = count; item < block.key_chunks(); ++item) {  // that only the other one sees
    shared.ring.await(item);
    shared.ring.release(item);
  }
  named_barrier(1 + kConsumers, kConsumers * kWarpgroup);  // the keys' buffers are free from here
  const Output d_q = args.pass.d_q;
  store_head(d_q.row(block.first_row(own)) + block.head(own) * kWideHead, d_q.stride,
             block.rows(own), d_queries, {kScoreScale, kScoreScale}, shared.keys[own]);
}

#endif

__global__ void __launch_bounds__(kAttentionThreads, 1)
    key_gradients_kernel(const __grid_constant__ Arguments args,
                         const __grid_constant__ AttentionMaps maps) {
#ifdef INPHASE_HOPPER_CODE
  wait_for_earlier_kernels();
  KeyStorage& shared = shared_storage<KeyStorage>();
  const KeyBlock block(args.op, args.pass.key_chunks[blockIdx.x / args.op.key_heads],
                       static_cast<int>(blockIdx.x % args.op.key_heads));
  const auto init = [&] {
    shared.key_ring.init();
    shared.query_ring.init();
    shared.d_output_ring.init();
    for (Barrier& barrier : shared.weights_ready) {
      barrier.init(kWarpgroup);
    }
  };
  const auto consume = [&] {
    shared.key_ring.await(0);
    if (__shfl_sync(kAllLanes, warpgroup_id(), 0) == 0) {
      sum_value_grads(shared, args, block);
    } else {
      sum_key_grads(shared, args, block);
    }
  };
  run_roles<kConsumers>(
      init, [&] { fetch_for_keys(shared, args, maps, block); }, consume);
#endif
}

template <typename Block>
__global__ void __launch_bounds__(kAttentionThreads, 1)
    query_gradients_kernel(const __grid_constant__ Arguments args,
                           const __grid_constant__ AttentionMaps maps) {
#ifdef INPHASE_HOPPER_CODE
  wait_for_earlier_kernels();
  QueryStorage& shared = shared_storage<QueryStorage>();
  const Block block(args.op);
  run_roles<kConsumers>([&] { shared.ring.init(); },
                        [&] { fetch_for_queries(shared, args, maps, block); },
                        [&] { sum_query_grads(shared, args, block); });
#endif
}

template <typename Block>
void run_for_queries(const Arguments& args, const AttentionMaps& maps, cudaStream_t stream) {
  launch_early(query_gradients_kernel<Block>,
               {Block::grid(args.op), kAttentionThreads, kQuerySharedBytes}, stream, args, maps);
}

}  // namespace

void wide_attention_backward(const PackedAttention& op, const WideAttentionBackward& pass,
                             cudaStream_t stream) {
  const Arguments args = {op, pass};
  const AttentionMaps maps(op, pass.d_output);
  PackedAttention whole = op;
  whole.query_chunks = pass.all_query_chunks;
  whole.query_chunk_count = pass.all_query_chunk_count;
  find_query_stats(whole, pass.d_output, static_cast<QueryStats*>(pass.query_scratch), stream);
  launch_early(key_gradients_kernel,
               {dim3(pass.key_chunk_count * op.key_heads), kAttentionThreads, kKeySharedBytes},
               stream, args, maps);
  (has_odd_groups(op) ? run_for_queries<QueryBlock<true>>
                      : run_for_queries<QueryBlock<false>>)(args, maps, stream);
}

}  // namespace inphase::kernels
