// The load pipelines of the delta rule's two scans. On Hopper one producer thread issues TMA loads,
// and the consumer warpgroups never wait for each other.

#include "kernels/delta_scan.cuh"

namespace inphase::kernels {
namespace {

constexpr int kStages = 3;

/// kGroups warpgroups share a block, and with it the fetches of q, k and the plan.
template <int kGroups>
struct Stage {
  QueriesAndKeys inputs;
  Panel values[kGroups];
  ChunkPlan plan;
};

template <typename Scan>
__global__ void __launch_bounds__(kWarpgroup, 1)
    portable_scan_kernel(const __grid_constant__ DeltaRule op,
                         const __grid_constant__ typename Scan::Pass pass) {
  wait_for_earlier_kernels();
  auto& stage = shared_storage<Stage<1>>();
  const Walk walk(op, 1, 0);
  Scan scan(walk, pass);
  const auto fetch = [&](int item, int /*stage*/) {
    const int chunk = Scan::chunk_of(walk, item);
    const int row = walk.first_row(chunk);
    const Input values = Scan::values(pass);
    stage.inputs.template fetch<kWarpgroup>(op, key_head_of(op, walk.head), row, walk.end - row);
    fetch_struct<kWarpgroup>(stage.plan, walk.scratch<ChunkPlan>(op.plans, chunk));
    fetch_rows<kWarpgroup>(stage.values[0], values.row(row) + walk.first_column(), values.stride,
                           walk.end - row);
  };
  const auto work = [&](int item, int /*stage*/) {
    scan.template step<PortableMma>(Scan::chunk_of(walk, item),
                                    {stage.inputs, stage.plan, stage.values[0]});
  };
  run_pipeline<1>(walk.chunks(), fetch, work);
  scan.finish();
}

struct Maps {
  KeyMaps keys;
  CUtensorMap values;
};

template <int kGroups>
constexpr size_t kHopperSharedBytes = kStages * sizeof(Stage<kGroups>) + 2 * alignof(Panel);

#ifdef INPHASE_HOPPER_CODE

template <int kGroups>
struct HopperStorage {
  Stage<kGroups> stages[kStages];
  Ring<kStages, kGroups * kWarpgroup> ring;
};

template <typename Scan, int kGroups>
__device__ void produce(HopperStorage<kGroups>& shared, const DeltaRule& op, const Maps& maps) {
  const Walk walk(op, kGroups, 0);
  const int key_head = key_head_of(op, walk.head);
#pragma unroll 1
  for (int item = 0; item < walk.chunks(); ++item) {
    const int chunk = Scan::chunk_of(walk, item);
    Stage<kGroups>& stage = shared.stages[item % kStages];
    const int bytes = sizeof(stage.inputs) + sizeof(stage.values) + sizeof(stage.plan);
    const Barrier& barrier = shared.ring.start_filling(item, bytes);
    stage.inputs.fetch(maps.keys, key_head, walk.first_row(chunk), barrier);
    bulk_fetch(stage.values, maps.values, walk.first_row(chunk), walk.first_column(), barrier);
    bulk_fetch(stage.plan, walk.scratch<ChunkPlan>(op.plans, chunk), barrier);
  }
}

template <typename Scan, int kGroups>
__device__ void consume(HopperStorage<kGroups>& shared, const DeltaRule& op,
                        const typename Scan::Pass& pass) {
  const Walk walk(op, kGroups, warpgroup_id());
  Scan scan(walk, pass);
#pragma unroll 1
  for (int item = 0; item < walk.chunks(); ++item) {
    Stage<kGroups>& stage = shared.stages[item % kStages];
    shared.ring.await(item);
    scan.template step<HopperMma>(Scan::chunk_of(walk, item),
                                  {stage.inputs, stage.plan, stage.values[warpgroup_id()]});
    shared.ring.release(item);
  }
  scan.finish();
}

#endif

template <typename Scan, int kGroups>
__global__ void __launch_bounds__((kGroups + 1) * kWarpgroup, 1)
    hopper_scan_kernel(const __grid_constant__ DeltaRule op,
                       const __grid_constant__ typename Scan::Pass pass,
                       const __grid_constant__ Maps maps) {
#ifdef INPHASE_HOPPER_CODE
  wait_for_earlier_kernels();
  static_assert(shared_bytes<HopperStorage<kGroups>>() == kHopperSharedBytes<kGroups>);
  auto& shared = shared_storage<HopperStorage<kGroups>>();
  run_roles<kGroups>([&] { shared.ring.init(); }, [&] { produce<Scan>(shared, op, maps); },
                     [&] { consume<Scan>(shared, op, pass); });
#endif
}

/// Each head is split over two blocks if that occupies more SMs.
template <typename Scan>
void start_scan(const DeltaRule& op, const typename Scan::Pass& pass, cudaStream_t stream) {
  const int heads = op.segment_count * op.value_heads;
  if (!use_hopper_kernels()) {
    launch(portable_scan_kernel<Scan>,
           {dim3(kHalves * heads), kWarpgroup, shared_bytes<Stage<1>>()}, stream, op, pass);
    return;
  }
  const Maps maps = {KeyMaps(op), make_value_map(op, Scan::values(pass))};
  if (kHalves * heads <= multiprocessor_count()) {
    launch_early(hopper_scan_kernel<Scan, 1>,
                 {dim3(kHalves * heads), 2 * kWarpgroup, kHopperSharedBytes<1>}, stream, op, pass,
                 maps);
  } else {
    launch_early(hopper_scan_kernel<Scan, kHalves>,
                 {dim3(heads), (kHalves + 1) * kWarpgroup, kHopperSharedBytes<kHalves>}, stream, op,
                 pass, maps);
  }
}

}  // namespace

void delta_rule_forward(const DeltaRule& op, const DeltaRuleForward& pass, cudaStream_t stream) {
  plan_chunks(op, pass, stream);
  start_scan<ForwardScan>(op, pass, stream);
}

void delta_rule_backward(const DeltaRule& op, const DeltaRuleBackward& pass, cudaStream_t stream) {
  start_scan<BackwardScan>(op, pass, stream);
  chunk_gradients(op, pass, stream);
}

}  // namespace inphase::kernels
