// The load pipeline of the delta rule's last kernel. On Hopper, TMA runs two items ahead.

#include "kernels/delta_grads.cuh"

namespace inphase::kernels {
namespace {

using namespace delta_grads;

/// Calls `copy(shared, global)` for each piece of an item's scratch data from the earlier kernels.
template <typename Copy>
__device__ void for_each_scratch(Stage& stage, const DeltaRule& op, const DeltaRuleBackward& pass,
                                 int chunk, int head, int half, Copy copy) {
  copy(stage.written, of_chunk<ChunkWritten>(op.written, op, chunk, head).halves[half]);
  copy(stage.state, of_chunk<ChunkState>(op.states, op, chunk, head).quarters[half]);
  copy(stage.d_state, of_chunk<ChunkState>(pass.d_states, op, chunk, head).quarters[half]);
  copy(stage.gates, of_chunk<ChunkPlan>(op.plans, op, chunk, head).gates);
}

struct PortableStorage {
  Workspace workspace;
  Stage stage;
};

__global__ void __launch_bounds__(kThreads, 1)
    portable_gradients_kernel(const __grid_constant__ DeltaRule op,
                              const __grid_constant__ DeltaRuleBackward pass) {
  wait_for_earlier_kernels();
  auto& shared = shared_storage<PortableStorage>();
  const Items items(op);
  const auto fetch = [&](int item, int /*stage*/) {
    const Place place = items.place(item);
    const int head = items.head(place, item);
    const int column = head * kDeltaWidth + item % kHalves * kTile;
    if (items.starts_place(item)) {
      shared.workspace.inputs.fetch<kThreads>(op, place.key_head, place.first_row, place.rows);
    }
    fetch_rows<kThreads>(shared.stage.d_output, pass.d_output.row(place.first_row) + column,
                         pass.d_output.stride, place.rows);
    fetch_rows<kThreads>(shared.stage.d_values, pass.d_v.row(place.first_row) + column,
                         pass.d_v.stride, place.rows);
    for_each_scratch(shared.stage, op, pass, place.chunk, head, item % kHalves,
                     [](auto& to, const auto& from) { fetch_struct<kThreads>(to, from); });
  };
  Gradients gradients;
  run_pipeline<1>(items.count(), fetch, [&](int item, int /*stage*/) {
    gradients.take<PortableMma>(item, shared.stage, shared.workspace, items, op, pass, [] {});
  });
}

constexpr int kStages = 3;
constexpr size_t kHopperSharedBytes =
    sizeof(Workspace) + kStages * sizeof(Stage) + 2 * alignof(Panel);

struct Maps {
  KeyMaps keys;
  CUtensorMap d_output;
  CUtensorMap d_values;
};

#ifdef INPHASE_HOPPER_CODE

struct HopperStorage {
  Workspace workspace;
  Stage stages[kStages];
  Barrier filled[kStages];
  Barrier inputs_filled;
};
static_assert(shared_bytes<HopperStorage>() == kHopperSharedBytes);

__device__ void fetch_item(HopperStorage& shared, int item, const Items& items, const DeltaRule& op,
                           const DeltaRuleBackward& pass, const Maps& maps) {
  constexpr int kBytes = offsetof(Stage, gates) + sizeof(ChunkGates);
  const Place place = items.place(item);
  const int head = items.head(place, item);
  const int column = head * kDeltaWidth + item % kHalves * kTile;
  Stage& stage = shared.stages[item % kStages];
  Barrier& barrier = shared.filled[item % kStages];
  barrier.arrive_expecting(kBytes);
  bulk_fetch(stage.d_output, maps.d_output, place.first_row, column, barrier);
  bulk_fetch(stage.d_values, maps.d_values, place.first_row, column, barrier);
  for_each_scratch(stage, op, pass, place.chunk, head, item % kHalves,
                   [&](auto& to, const auto& from) { bulk_fetch(to, from, barrier); });
  // Shared memory holds only one chunk's q and k, so the next ones are prefetched into L2.
  for (int half = 0; half < kHalves && items.starts_place(item); ++half) {
    bulk_prefetch(maps.keys.q, place.first_row, place.key_head * kDeltaWidth + half * kTile);
    bulk_prefetch(maps.keys.k, place.first_row, place.key_head * kDeltaWidth + half * kTile);
  }
}

__device__ void fetch_inputs(HopperStorage& shared, const Place& place, const Maps& maps) {
  shared.inputs_filled.arrive_expecting(sizeof(QueriesAndKeys));
  shared.workspace.inputs.fetch(maps.keys, place.key_head, place.first_row, shared.inputs_filled);
}

#endif

/// The accumulators take all the registers, so there is no dedicated producer warp.
__global__ void __launch_bounds__(kThreads, 1)
    hopper_gradients_kernel(const __grid_constant__ DeltaRule op,
                            const __grid_constant__ DeltaRuleBackward pass,
                            const __grid_constant__ Maps maps) {
#ifdef INPHASE_HOPPER_CODE
  wait_for_earlier_kernels();
  auto& shared = shared_storage<HopperStorage>();
  const Items items(op);
  if (threadIdx.x == 0) {
    shared.inputs_filled.init(1);
    for (Barrier& barrier : shared.filled) {
      barrier.init(1);
    }
  }
  publish_shared();

  Gradients gradients;
#pragma unroll 1
  for (int item = 1 - kStages; item < items.count(); ++item) {
    __syncthreads();
    if (threadIdx.x == 0 && item + kStages - 1 < items.count()) {
      fetch_item(shared, item + kStages - 1, items, op, pass, maps);
    }
    if (item < 0) {
      continue;
    }
    if (threadIdx.x == kWarpgroup && items.starts_place(item)) {
      fetch_inputs(shared, items.place(item), maps);
    }
    __syncwarp();
    shared.filled[item % kStages].wait(item / kStages);
    gradients.take<HopperMma>(item, shared.stages[item % kStages], shared.workspace, items, op,
                              pass, [&] { shared.inputs_filled.wait(items.places_before(item)); });
  }
#endif
}

}  // namespace

void chunk_gradients(const DeltaRule& op, const DeltaRuleBackward& pass, cudaStream_t stream) {
  const dim3 blocks(std::min(op.chunk_count * op.key_heads, multiprocessor_count()));
  if (!use_hopper_kernels()) {
    launch(portable_gradients_kernel, {blocks, kThreads, shared_bytes<PortableStorage>()}, stream,
           op, pass);
    return;
  }
  const Maps maps = {KeyMaps(op), make_value_map(op, pass.d_output),
                     make_value_map(op, {pass.d_v.data, pass.d_v.stride})};
  launch_early(hopper_gradients_kernel, {blocks, kThreads, kHopperSharedBytes}, stream, op, pass,
               maps);
}

}  // namespace inphase::kernels
