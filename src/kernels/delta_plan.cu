// The delta rule's first kernel: a block makes the ChunkPlan of one chunk and value head.

#include "kernels/delta_plan.cuh"

namespace inphase::kernels {
namespace {

constexpr int kThreads = kWarpgroup;

struct Storage {
  union {
    QueriesAndKeys inputs;
    Overlap overlap;
  };
  ChunkGates gates;
};

template <typename Mma>
__global__ void __launch_bounds__(kThreads, 4)
    plan_chunks_kernel(DeltaRule op, DeltaRuleForward pass) {
  wait_for_earlier_kernels();
  Storage& shared = shared_storage<Storage>();
  ChunkGates& gates = shared.gates;
  const int index = blockIdx.x / op.value_heads;
  const int head = blockIdx.x % op.value_heads;
  const Chunk chunk = op.chunks[index];
  const int rows = chunk.segment_end - chunk.first_row;
  ChunkPlan& plan = of_chunk<ChunkPlan>(op.plans, op, index, head);

  shared.inputs.fetch<kThreads>(op, key_head_of(op, head), chunk.first_row, rows);
  end_fetch_group();
  if (warp_id() == 0) {
    const auto place = [&](int row) {
      return int64_t{chunk.first_row + row} * op.value_heads + head;
    };
    set_gates(
        gates, rows, [&](int row) { return pass.g[place(row)]; },
        [&](int row) { return pass.beta[place(row)]; });
  }
  await_fetches();

  const PlanOperands made =
      make_plan<Mma>(shared.inputs, op.scale, op.normalize, gates, shared.overlap);
  store_operand(plan.scores, made.scores);
  store_operand(plan.solve[0], made.solve[0]);
  store_operand(plan.solve[1], made.solve[1]);
  if (threadIdx.x < sizeof(ChunkGates) / sizeof(uint4)) {
    reinterpret_cast<uint4*>(&plan.gates)[threadIdx.x] =
        reinterpret_cast<const uint4*>(&gates)[threadIdx.x];
  }
}

}  // namespace

void plan_chunks(const DeltaRule& op, const DeltaRuleForward& pass, cudaStream_t stream) {
  launch_early(
      use_hopper_kernels() ? plan_chunks_kernel<HopperMma> : plan_chunks_kernel<PortableMma>,
      {dim3(op.chunk_count * op.value_heads), kThreads, shared_bytes<Storage>()}, stream, op, pass);
}

}  // namespace inphase::kernels
