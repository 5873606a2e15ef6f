// Persistent flash attention. A block takes 128 queries of one head at a time, 64 for each
// consumer, and walks over their keys in steps of 128. At these widths the softmax takes almost as
// long as the GEMMs, so the consumers ping-pong: one runs its softmax while the other uses the
// tensor cores.

#include "kernels/hopper_attention.cuh"
#include "kernels/narrow_attention.h"
#include "kernels/running_softmax.cuh"

namespace inphase::kernels {
namespace {

constexpr int kSlots = 2;
constexpr int kKeyTiles = 2;  // in each step

template <int N>
struct Storage {
  Panel queries[kConsumers][N];
  Panel staging[kConsumers][N];
  Panel keys[kSlots][kKeyTiles][N];
  Panel values[kSlots][kKeyTiles][N];
  Ring<1, kConsumerThreads> query_ring;
  Ring<kSlots, kConsumerThreads> key_ring;
  Ring<kSlots, kConsumerThreads> value_ring;
};

#ifdef INPHASE_HOPPER_CODE

/// Calls visit(round, chunk, head, steps). The list is sorted by descending work, so blocks take
/// from it in snake order to balance the load.
template <bool kCausal, typename Visit>
__device__ void for_own_queries(const PackedAttention& op, Visit visit) {
#pragma unroll 1
  for (int round = 0;; ++round) {
    const int index = round * gridDim.x + (round % 2 == 0 ? blockIdx.x : block_from_the_end());
    if (index >= op.query_chunk_count * op.query_heads) {
      return;
    }
    const AttentionChunk chunk = op.query_chunks[index / op.query_heads];
    const int keys = kCausal
                         ? min(chunk.past() + (chunk.index + kConsumers) * kTile, chunk.key_count)
                         : chunk.key_count;
    visit(round, chunk, index % op.query_heads, (keys - 1) / (kKeyTiles * kTile) + 1);
  }
}

template <int N>
__device__ void fetch_two_chunks(Panel (&panels)[2][N], const CUtensorMap& map, int row, int head,
                                 const Barrier& barrier) {
  bulk_fetch(panels[0], map, row, head * N * kTile, barrier);
  bulk_fetch(panels[1], map, row + kTile, head * N * kTile, barrier);
}

template <bool kCausal, int N>
__device__ void produce(Storage<N>& shared, const PackedAttention& op, const AttentionMaps& maps) {
  int item = 0;
  for_own_queries<kCausal>(op, [&](int round, const AttentionChunk& chunk, int head, int steps) {
    fetch_two_chunks(shared.queries, maps.q, chunk.query_begin + chunk.index * kTile, head,
                     shared.query_ring.start_filling(round, sizeof(shared.queries)));
    const int key_head = head / (op.query_heads / op.key_heads);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ++item) {
      const int row = chunk.key_begin + step * kKeyTiles * kTile;
      fetch_two_chunks(shared.keys[item % kSlots], maps.k, row, key_head,
                       shared.key_ring.start_filling(item, sizeof(shared.keys[0])));
      fetch_two_chunks(shared.values[item % kSlots], maps.v, row, key_head,
                       shared.value_ring.start_filling(item, sizeof(shared.values[0])));
    }
  });
}

// Without these ping-pong barriers, both consumers would use the tensor cores and then both idle.
constexpr int kFirstTurnBarrier = 1 + kConsumers;

__device__ void await_turn() {
  named_barrier(kFirstTurnBarrier + warpgroup_id(), kConsumerThreads);
}

__device__ void pass_turn() {
  asm volatile("bar.arrive %0, %1;" ::"r"(kFirstTurnBarrier + 1 - warpgroup_id()),
               "n"(kConsumerThreads)
               : "memory");
}

/// One consumer's 64 queries.
template <bool kCausal, int N>
class Queries {
 public:
  /// `last_key` is the last that the first query sees.
  __device__ Queries(Storage<N>& shared, int last_key) : shared_(shared), lead_(last_key) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      queries_[i] = load_operand(shared.queries[warpgroup_id()][i]);
    }
  }

  /// Each turn issues this step's Q K' together with the previous step's P V.
  __device__ void attend(int first_item, int steps) {
    Tile scores[kKeyTiles];
    shared_.key_ring.await(first_item);
    await_turn();
    start_scores(scores, first_item);
    pass_turn();
    finish_adding(scores);
    shared_.key_ring.release(first_item);
    weigh(scores);
#pragma unroll 1
    for (int item = first_item + 1; item < first_item + steps; ++item) {
      shared_.key_ring.await(item);
      shared_.value_ring.await(item - 1);
      await_turn();
      start_scores(scores, item);
      start_values(item - 1);
      pass_turn();
      finish_adding(scores);
      finish_adding(output);
      shared_.key_ring.release(item);
      shared_.value_ring.release(item - 1);
      weigh(scores);
    }
    shared_.value_ring.await(first_item + steps - 1);
    start_values(first_item + steps - 1);
    finish_adding(output);
    shared_.value_ring.release(first_item + steps - 1);
  }

  Tile output[N] = {};
  RunningSoftmax<N * kTile> softmax;

 private:
  __device__ void start_scores(Tile (&scores)[kKeyTiles], int item) const {
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      set_row_products<HopperMma>(scores[tile], queries_, shared_.keys[item % kSlots][tile]);
    }
  }

  __device__ void start_values(int item) {
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      start_adding(output, weights_[tile], shared_.values[item % kSlots][tile]);
    }
  }

  __device__ void weigh(Tile (&scores)[kKeyTiles]) {
    if (lead_ < kKeyTiles * kTile - 1) {
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; ++tile) {
        assign(scores[tile], [&](int i) {
          const bool is_seen =
              tile * kTile + Tile::column(i) <= (kCausal ? Tile::row(i) : 0) + lead_;
          return is_seen ? scores[tile][i] : -INFINITY;
        });
      }
    }
    lead_ -= kKeyTiles * kTile;
    softmax.update(scores, output, weights_);
  }

  Storage<N>& shared_;
  int lead_;  // the first query's last key, counted from the next step's first
  Operand queries_[N];
  Operand weights_[kKeyTiles];
};

template <bool kCausal, int N>
__device__ void consume(Storage<N>& shared, const PackedAttention& op) {
  if (warpgroup_id() == 1) {
    pass_turn();
  }
  int item = 0;
  for_own_queries<kCausal>(op, [&](int round, const AttentionChunk& chunk, int head, int steps) {
    const int first = (chunk.index + warpgroup_id()) * kTile;
    const int first_row = chunk.query_begin + first;
    const int rows = chunk.query_count - first;
    shared.query_ring.await(round);
    Queries<kCausal, N> queries(shared, kCausal ? chunk.past() + first : chunk.key_count - 1);
    finish_reading();
    shared.query_ring.release(round);
    queries.attend(item, steps);
    item += steps;
    const Floats<2> factors =
        queries.softmax.finish(op.log_sums + int64_t{head} * op.query_rows + first_row, rows);
    store_head(op.output.row(first_row) + head * N * kTile, op.output.stride, rows, queries.output,
               factors, shared.staging[warpgroup_id()]);
  });
  if (warpgroup_id() == 0) {
    await_turn();
  }
}

#endif

template <bool kCausal, int N>
__global__ void __launch_bounds__(kAttentionThreads, 1)
    narrow_attention_forward_kernel(const __grid_constant__ PackedAttention op,
                                    const __grid_constant__ AttentionMaps maps) {
#ifdef INPHASE_HOPPER_CODE
  wait_for_earlier_kernels();
  auto& shared = shared_storage<Storage<N>>();
  const auto init = [&] {
    shared.query_ring.init();
    shared.key_ring.init();
    shared.value_ring.init();
  };
  run_roles<kConsumers>(
      init, [&] { produce<kCausal>(shared, op, maps); }, [&] { consume<kCausal>(shared, op); });
#endif
}

template <int N>
void run(const PackedAttention& op, cudaStream_t stream) {
  const int blocks = std::min(op.query_chunk_count * op.query_heads, multiprocessor_count());
  launch_early(op.mask == AttentionMask::kCausal ? narrow_attention_forward_kernel<true, N>
                                                 : narrow_attention_forward_kernel<false, N>,
               {dim3(blocks), kAttentionThreads, shared_bytes<Storage<N>>()}, stream, op,
               AttentionMaps(op));
}

}  // namespace

void narrow_attention_forward(const PackedAttention& op, cudaStream_t stream) {
  (op.width == kTile ? run<1> : run<2>)(op, stream);
}

}  // namespace inphase::kernels
