// Flash attention: a block walks over the keys that its chunk of queries sees, with an online
// softmax.

#include "kernels/running_softmax.cuh"
#include "kernels/wide_attention.cuh"

namespace inphase::kernels {
namespace {

constexpr int kSlots = 2;
constexpr size_t kSharedBytes = (kConsumers + 2 * kSlots) * sizeof(HeadPanels) + 2 * alignof(Panel);

#ifdef INPHASE_HOPPER_CODE

struct Storage {
  HeadPanels queries[kConsumers];
  HeadPanels keys[kSlots];
  HeadPanels values[kSlots];
  Ring<1, kConsumerThreads> query_ring;
  Ring<kSlots, kConsumerThreads> key_ring;
  Ring<kSlots, kConsumerThreads> value_ring;
};
static_assert(shared_bytes<Storage>() == kSharedBytes);

template <typename Block>
__device__ void produce(Storage& shared, const AttentionMaps& maps, const Block& block) {
  const Barrier& queries = shared.query_ring.start_filling(0, sizeof(shared.queries));
  for (int i = 0; i < kConsumers; ++i) {
    bulk_fetch(shared.queries[i], maps.q, block.first_row(i), block.head(i) * kWideHead, queries);
  }
  const int count = block.key_chunks();
#pragma unroll 1
  for (int item = 0; item < count; ++item) {
    const int row = block.chunk.key_begin + item * kTile;
    bulk_fetch(shared.keys[item % kSlots], maps.k, row, block.key_column,
               shared.key_ring.start_filling(item, sizeof(HeadPanels)));
    bulk_fetch(shared.values[item % kSlots], maps.v, row, block.key_column,
               shared.value_ring.start_filling(item, sizeof(HeadPanels)));
  }
}

template <typename Block>
__device__ void consume(Storage& shared, const PackedAttention& op, const Block& block) {
  HeadPanels& own_queries = shared.queries[warpgroup_id()];
  shared.query_ring.await(0);
  const ResidentHead queries(own_queries);
  HeadTiles output = {};
  RunningSoftmax<kWideHead> softmax;

  const int count = block.key_chunks();
#pragma unroll 1
  for (int item = 0; item < count; ++item) {
    shared.key_ring.await(item);
    Tile scores = queries.times(shared.keys[item % kSlots]);
    shared.key_ring.release(item);

    const int lead = block.chunk.past() + (block.index(warpgroup_id()) - item) * kTile;
    if (lead < kTile - 1) {
      assign(scores,
             [&](int i) { return Tile::column(i) <= Tile::row(i) + lead ? scores[i] : -INFINITY; });
    }
    const Operand weights = softmax.update(scores, output);

    shared.value_ring.await(item);
    start_adding(output, weights, shared.values[item % kSlots]);
    finish_adding(output);
    shared.value_ring.release(item);
  }

  const int head = block.head(warpgroup_id());
  const int first_row = block.first_row(warpgroup_id());
  const int rows = block.rows(warpgroup_id());
  const Floats<2> factors =
      softmax.finish(op.log_sums + int64_t{head} * op.query_rows + first_row, rows);
  store_head(op.output.row(first_row) + head * kWideHead, op.output.stride, rows, output, factors,
             own_queries);
}

#endif

template <typename Block>
__global__ void __launch_bounds__(kAttentionThreads, 1)
    wide_attention_forward_kernel(const __grid_constant__ PackedAttention op,
                                  const __grid_constant__ AttentionMaps maps) {
#ifdef INPHASE_HOPPER_CODE
  wait_for_earlier_kernels();
  Storage& shared = shared_storage<Storage>();
  const Block block(op);
  const auto init = [&] {
    shared.query_ring.init();
    shared.key_ring.init();
    shared.value_ring.init();
  };
  run_roles<kConsumers>(
      init, [&] { produce(shared, maps, block); }, [&] { consume(shared, op, block); });
#endif
}

template <typename Block>
void run(const PackedAttention& op, cudaStream_t stream) {
  launch_early(wide_attention_forward_kernel<Block>,
               {Block::grid(op), kAttentionThreads, kSharedBytes}, stream, op, AttentionMaps(op));
}

}  // namespace

void wide_attention_forward(const PackedAttention& op, cudaStream_t stream) {
  (has_odd_groups(op) ? run<QueryBlock<true>> : run<QueryBlock<false>>)(op, stream);
}

}  // namespace inphase::kernels
