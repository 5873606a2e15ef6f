// With P the softmax weights, dS = P * (dO V' - dO . O) is the gradient of the scores.
//
// A block takes 128 keys, and each consumer accumulates dV = P' dO and dK = dS' Q for 64 of them.
// dQ = dS K needs both consumers' dS, so it lags one item behind, and neither waits for the other.
// It is added atomically to float32 sums in global memory, which a last kernel rounds.
//
// A tile of P or dS has a row for each key and a column for each query.

#include "kernels/hopper_attention.cuh"
#include "kernels/narrow_attention.h"

namespace inphase::kernels {
namespace {

constexpr int kSlots = 3;
// A consumer that has the other's dS for item i knows that the other is done with item i - 2, so
// three buffers suffice.
constexpr int kScoreSlots = 3;

template <int N>
constexpr float kScoreScale = N == 1 ? 0.125F : 0.08838834764F;  // one over the root of the width

struct Arguments {
  PackedAttention op;
  NarrowAttentionBackward pass;
};

/// dQ's sums are stored in the accumulator's fragment order, so a warp's atomics are coalesced.
__device__ float4* own_sums(const Arguments& args, int64_t tile) {
  return reinterpret_cast<float4*>(args.pass.d_q_sums + tile * kTile * kTile) +
         threadIdx.x % kWarpgroup;
}

template <int N>
struct Storage {
  Panel keys[kConsumers][N];
  Panel values[kConsumers][N];
  Panel queries[kSlots][N];
  Panel d_outputs[kSlots][N];
  Panel d_scores[kScoreSlots][kConsumers];
  QueryStats stats[kSlots];
  Barrier d_scores_ready[kScoreSlots];
  Ring<1, kConsumerThreads> key_ring;
  Ring<kSlots, kConsumerThreads> query_ring;
};

#ifdef INPHASE_HOPPER_CODE

template <bool kCausal, int N>
__device__ void produce(Storage<N>& shared, const Arguments& args, const AttentionMaps& maps,
                        const KeyBlock& block) {
  const Barrier& resident = shared.key_ring.start_filling(0, 2 * sizeof(shared.keys));
  for (int i = 0; i < kConsumers; ++i) {
    const int row = block.first_row() + i * kTile;
    bulk_fetch(shared.keys[i], maps.k, row, block.key_head * N * kTile, resident);
    bulk_fetch(shared.values[i], maps.v, row, block.key_head * N * kTile, resident);
  }
  const auto* stats = static_cast<const QueryStats*>(args.pass.query_scratch);
  block.for_each_item<kCausal>([&](int item, int query_chunk, int head) {
    const int slot = item % kSlots;
    const int row = block.chunk.query_begin + query_chunk * kTile;
    const Barrier& barrier =
        shared.query_ring.start_filling(item, 2 * sizeof(shared.queries[0]) + sizeof(QueryStats));
    bulk_fetch(shared.queries[slot], maps.q, row, head * N * kTile, barrier);
    bulk_fetch(shared.d_outputs[slot], maps.d_output, row, head * N * kTile, barrier);
    bulk_fetch(shared.stats[slot], stats[scratch_index(args.op, block.chunk, query_chunk, head)],
               barrier);
  });
}

/// One consumer's 64 keys.
template <bool kCausal, int N>
class Keys {
 public:
  __device__ Keys(Storage<N>& shared, const Arguments& args)
      : shared_(shared), args_(args), own_(__shfl_sync(kAllLanes, warpgroup_id(), 0)) {}

  __device__ void run(const KeyBlock& block) {
    shared_.key_ring.await(0);
    int items = 0;
    int64_t last_index = 0;
    block.for_each_item<kCausal>([&](int item, int query_chunk, int head) {
      shared_.query_ring.await(item);
      const int last_key =
          kCausal ? block.chunk.past() + query_chunk * kTile : block.chunk.key_count - 1;
      differentiate(item, last_key - (block.chunk.index + own_) * kTile);
      if (item > 0 && has_query_grads(item - 1)) {
        Tile d_queries;
        start_query_grads(d_queries, item - 1);
        start_own_grads(item);
        HopperMma::wait<2 * N>(d_queries);
        add_query_grads(d_queries, last_index);
        finish_own_grads();
      } else {
        if (item > 0) {
          await_scores(item - 1);
        }
        start_own_grads(item);
        finish_own_grads();
      }
      shared_.query_ring.release(item);
      items = item + 1;
      last_index = scratch_index(args_.op, block.chunk, query_chunk, head);
    });
    if (has_query_grads(items - 1)) {
      Tile d_queries;
      start_query_grads(d_queries, items - 1);
      HopperMma::wait(d_queries);
      add_query_grads(d_queries, last_index);
    }
    // Only this consumer reads its V panels, so they can stage both results.
    const auto store = [&](Output rows, const Tile(&sums)[N], float factor) {
      store_head(rows.row(block.first_row() + own_ * kTile) + block.key_head * N * kTile,
                 rows.stride, block.rows() - own_ * kTile, sums, {factor, factor},
                 shared_.values[own_]);
    };
    store(args_.pass.d_k, d_keys_, kScoreScale<N>);
    store(args_.pass.d_v, d_values_, 1.0F);
  }

 private:
  /// Computes P and dS. `lead` is the first query's last key, counted from this consumer's first.
  __device__ void differentiate(int item, int lead) {
    const int slot = item % kSlots;
    const QueryStats& stats = shared_.stats[slot];
    Tile scores;
    Tile d_weights;
    set_row_products<HopperMma>(scores, shared_.keys[own_], shared_.queries[slot]);
    set_row_products<HopperMma>(d_weights, shared_.values[own_], shared_.d_outputs[slot]);
    HopperMma::wait<N>(scores);
    Tile weights;
    assign(weights, [&](int i) {
      return exp2_fast(scores[i] * (kScoreScale<N> * kLog2E) - at_column(stats.log_sum, i));
    });
    if (lead < kTile - 1) {
      assign(weights, [&](int i) {
        return Tile::row(i) <= (kCausal ? Tile::column(i) : 0) + lead ? weights[i] : 0.0F;
      });
    }
    HopperMma::wait(d_weights);
    d_scores_ = make_operand(
        [&](int i) { return weights[i] * (d_weights[i] - at_column(stats.output_dot, i)); });
    weights_ = to_operand(weights);
  }

  __device__ void start_own_grads(int item) {
    start_adding(d_values_, weights_, shared_.d_outputs[item % kSlots]);
    start_adding(d_keys_, d_scores_, shared_.queries[item % kSlots]);
    Panel& panel = shared_.d_scores[item % kScoreSlots][own_];
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      store_8x8s(panel.at(warp_id() % 4 * 16 + lane_id() % 16, step * 16 + lane_id() / 16 * 8),
                 d_scores_.pairs + 4 * step);
    }
    publish_to_async();
    shared_.d_scores_ready[item % kScoreSlots].arrive();
  }

  __device__ void finish_own_grads() {
    finish_adding(d_values_);
    finish_adding(d_keys_);
  }

  /// The consumers split dQ's columns or, if those are a single tile, take alternate items.
  __device__ bool has_query_grads(int item) const {
    return N == kConsumers || item % 2 == own_;
  }
  __device__ int query_tile() const {
    return N == kConsumers ? own_ : 0;
  }

  __device__ void await_scores(int item) {
    shared_.d_scores_ready[item % kScoreSlots].wait(item / kScoreSlots);
  }

  __device__ void start_query_grads(Tile& d_queries, int item) {
    await_scores(item);
    const auto& d_scores = shared_.d_scores[item % kScoreSlots];
    HopperMma::set(d_queries, Transposed{d_scores[0]}, shared_.keys[0][query_tile()]);
    HopperMma::add(d_queries, Transposed{d_scores[1]}, shared_.keys[1][query_tile()]);
  }

  __device__ void add_query_grads(const Tile& d_queries, int64_t index) const {
    float4* sums = own_sums(args_, index * N + query_tile());
#pragma unroll
    for (int i = 0; i < Tile::kSize; i += 4) {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums + i / 4 * kWarpgroup),
                   "f"(d_queries[i]), "f"(d_queries[i + 1]), "f"(d_queries[i + 2]),
                   "f"(d_queries[i + 3])
                   : "memory");
    }
  }

  Storage<N>& shared_;
  const Arguments& args_;
  int own_;
  Tile d_keys_[N] = {};
  Tile d_values_[N] = {};
  Operand weights_;
  Operand d_scores_;
};

#endif

template <bool kCausal, int N>
__global__ void __launch_bounds__(kAttentionThreads, 1)
    narrow_attention_backward_kernel(const __grid_constant__ Arguments args,
                                     const __grid_constant__ AttentionMaps maps) {
#ifdef INPHASE_HOPPER_CODE
  wait_for_earlier_kernels();
  auto& shared = shared_storage<Storage<N>>();
  const KeyWork work = args.pass.work[blockIdx.x];
  const KeyBlock block(args.op, args.pass.key_chunks[work.chunk], work.key_head);
  const auto init = [&] {
    shared.key_ring.init();
    shared.query_ring.init();
    for (Barrier& barrier : shared.d_scores_ready) {
      barrier.init(kConsumerThreads);
    }
  };
  run_roles<kConsumers>(
      init, [&] { produce<kCausal>(shared, args, maps, block); },
      [&] { Keys<kCausal, N>(shared, args).run(block); });
#endif
}

/// A block takes one tile.
template <int N>
__global__ void round_query_grads_kernel(Arguments args) {
  __shared__ Panel staging;
  wait_for_earlier_kernels();
  const int tiles = args.op.query_heads * N;
  const AttentionChunk chunk = args.op.query_chunks[blockIdx.x / tiles];
  const int tile = blockIdx.x % tiles;
  const float4* sums = own_sums(args, scratch_index(args.op, chunk, chunk.index, 0) * N + tile);
  Tile d_queries;
#pragma unroll
  for (int i = 0; i < Tile::kSize; i += 4) {
    const float4 four = sums[i / 4 * kWarpgroup];
    memcpy(&d_queries[i], &four, sizeof(four));
  }
  scale(d_queries, kScoreScale<N>);
  store_operand(staging, to_operand(d_queries));
  __syncthreads();
  const Output d_q = args.pass.d_q;
  store_rows<kWarpgroup>(d_q.row(chunk.query_begin + chunk.index * kTile) + tile * kTile,
                         d_q.stride, chunk.query_count - chunk.index * kTile, staging);
}

template <int N>
void run(const Arguments& args, cudaStream_t stream) {
  const auto& [op, pass] = args;
  const int64_t tiles = int64_t{op.query_chunk_count} * op.query_heads * N;
  check(cudaMemsetAsync(pass.d_q_sums, 0, tiles * kTile * kTile * sizeof(float), stream));
  find_query_stats(op, pass.d_output, static_cast<QueryStats*>(pass.query_scratch), stream);
  launch_early(op.mask == AttentionMask::kCausal ? narrow_attention_backward_kernel<true, N>
                                                 : narrow_attention_backward_kernel<false, N>,
               {dim3(pass.work_count), kAttentionThreads, shared_bytes<Storage<N>>()}, stream, args,
               AttentionMaps(op, pass.d_output));
  launch_early(round_query_grads_kernel<N>, {dim3(tiles), kWarpgroup}, stream, args);
}

}  // namespace

void narrow_attention_backward(const PackedAttention& op, const NarrowAttentionBackward& pass,
                               cudaStream_t stream) {
  (op.width == kTile ? run<1> : run<2>)({op, pass}, stream);
}

}  // namespace inphase::kernels
