// A block takes one value head of one sequence. With S the stored state and (k_j, n_j) the pending
// writes, the true state is exp(G) S + sum_j exp(G - G_j) n_j k_j', and the step needs only its
// products with q and k.

#include "kernels/delta_state.cuh"
#include "kernels/delta_step.cuh"

namespace inphase::kernels {
namespace {

constexpr int kWidth = kHeadWidth;

struct alignas(16) Shared {
  float q[kWidth];  // after the conv, not yet normalised
  float k[kWidth];
  float v[kWidth];
  float output_gate[kWidth];  // times the norm's weight
  float state_q[kWidth];      // S q
  float state_k[kWidth];
  PendingWrites pending;
  float pending_q[kPendingSteps];  // k_j . q
  float pending_k[kPendingSteps];
  float g;
  float beta;
};

__global__ void __launch_bounds__(kStepThreads, 2)
    delta_step_kernel(const __grid_constant__ DeltaStep op, PendingWrites* pending, Output output) {
  __shared__ Shared shared;
  start_next_kernel();
  const StepToken token(op);
  const int lane_column = 4 * lane_id();
  const int column = threadIdx.x % kWidth;
  const bool first_half = threadIdx.x < kWidth;
  Bf16& result = output.row(token.row)[token.head * kWidth + column];
  if (token.position < 0) {
    wait_for_earlier_kernels();
    result = 0.0F;
    return;
  }
  const int entry = token.position % kPendingSteps;
  PendingWrites& stored = pending[token.cache_index];

  // Earlier steps wrote these, so their loads can overlap with the projection's GEMM.
  HeldState state(token.state());
  const bool is_pending = warp_id() < entry;
  const auto fetch = [&](const float* vector) {
    return is_pending ? load<4>(vector + lane_column) : Floats<4>{};
  };
  const Floats<4> pending_key = fetch(stored.keys[warp_id()]);
  const Floats<4> pending_value = fetch(stored.values[warp_id()]);
  const float pending_decay = is_pending ? stored.log_decay[warp_id()] : 0.0F;
  const float gain = op.norm[column];
  // The first half of the block convolves v and k. The second convolves q, and fetches the gates.
  const ConvColumn own_conv =
      token.prepare_conv((first_half ? token.value_start() : token.query_start()) + column);
  const ConvColumn key_conv = token.prepare_conv(token.key_start() + column);
  const Bf16* second_input =
      first_half ? op.projected.row(token.row) + key_conv.column : token.z() + column;
  const Bf16* third_input = lane_id() == 0 ? token.a() : token.b();
  store(shared.pending.keys[warp_id()] + lane_column, pending_key);
  store(shared.pending.values[warp_id()] + lane_column, pending_value);
  if (lane_id() == 0) {
    shared.pending.log_decay[warp_id()] = pending_decay;
  }
  token.prefetch_later_state();
  wait_for_earlier_kernels();

  // Every thread makes the same three loads, before any branch, so they are in flight together.
  const Bf16 own_input = token.input(own_conv);
  const Bf16 second = *second_input;
  const float third = *third_input;
  const float a = __shfl_sync(kAllLanes, third, 0);
  const float b = __shfl_sync(kAllLanes, third, 1);
  (first_half ? shared.v : shared.q)[column] = token.convolve(own_conv, own_input);
  if (first_half) {
    shared.k[column] = token.convolve(key_conv, second);
  } else {
    shared.output_gate[column] = gain * output_gate(second, op.sigmoid_gate);
    if (column == 0) {
      shared.g = log_decay_step(a, token.a_log, token.dt_bias);
      shared.beta = sigmoid(b);
    }
  }
  __syncthreads();

  const Floats<4> q = load<4>(shared.q + lane_column);
  const Floats<4> k = load<4>(shared.k + lane_column);
  const float query_scale = rsqrtf(kWidth * (warp_reduce(dot(q, q)) + 1e-6F));
  const float key_scale = rsqrtf(warp_reduce(dot(k, k)) + 1e-6F);
  const float query_dot_key = warp_reduce(dot(q, k));
  const float pending_q = warp_reduce(dot(pending_key, q));
  const float pending_k = warp_reduce(dot(pending_key, k));
  if (lane_id() == 0) {
    shared.pending_q[warp_id()] = pending_q;
    shared.pending_k[warp_id()] = pending_k;
  }
  state.multiply(shared.q, shared.k, shared.state_q, shared.state_k);
  __syncthreads();

  const float log_decay = (entry > 0 ? shared.pending.log_decay[entry - 1] : 0.0F) + shared.g;
  float recalled = exp_fast(log_decay) * shared.state_k[column];
  float read = exp_fast(log_decay) * shared.state_q[column];
  // Entries that are not pending hold zeros. A loop of fixed length has all its loads in flight.
#pragma unroll
  for (int j = 0; j < kPendingSteps - 1; ++j) {
    const float value =
        exp_fast(log_decay - shared.pending.log_decay[j]) * shared.pending.values[j][column];
    recalled += value * shared.pending_k[j];
    read += value * shared.pending_q[j];
  }
  const float written = shared.beta * (shared.v[column] - key_scale * recalled);
  const float mixed = query_scale * (read + written * key_scale * query_dot_key);

  const bool due = entry == kPendingSteps - 1;
  PendingWrites& destination = due ? shared.pending : stored;
  if (first_half) {
    destination.values[entry][column] = written;
  } else {
    destination.keys[entry][column] = key_scale * shared.k[column];
  }
  if (threadIdx.x == 0) {
    destination.log_decay[entry] = log_decay;
  }

  // The reduction's barriers also make the pending updates visible to the whole block.
  const float scale = rsqrtf(block_reduce(first_half ? mixed * mixed : 0.0F) / kWidth + op.eps);
  if (first_half) {
    result = mixed * scale * shared.output_gate[column];
  }
  if (due) {
    state.apply(shared.pending, token.state());
  }
}

}  // namespace

void delta_step(const DeltaStep& op, PendingWrites* pending, Output output, cudaStream_t stream) {
  launch(delta_step_kernel, {dim3(op.rows * op.value_heads), kStepThreads}, stream, op, pending,
         output);
}

}  // namespace inphase::kernels
