// A block takes one value head of one sequence, and each warp one of its tokens. The arithmetic is
// that of delta_step.cu, with the draft's earlier tokens as further pending writes. Of all that,
// only the values that they write depend on one another, and only within a column.

#include "kernels/delta_draft.h"
#include "kernels/delta_state.cuh"
#include "kernels/delta_step.cuh"

namespace inphase::kernels {
namespace {

static_assert(kMostDraftRows == kStepThreads / kWarp, "a warp takes each token");

constexpr int kWidth = kHeadWidth;
constexpr int kEntries = kPendingSteps + kMostDraftRows;

struct alignas(16) Shared {
  // The pending writes, then the draft's. A token's value is its v until it has been resolved.
  float keys[kEntries][kWidth];
  float values[kEntries][kWidth];
  float log_decay[kEntries];

  float queries[kMostDraftRows][kWidth];
  Bf16 z[kMostDraftRows][kWidth];
  float state_q[kMostDraftRows][kWidth];  // S q
  float state_k[kMostDraftRows][kWidth];
  float mixed[kMostDraftRows][kWidth];
  float keys_q[kMostDraftRows][kEntries];  // k_j . q
  float keys_k[kMostDraftRows][kEntries];
  float g[kMostDraftRows];
  float beta[kMostDraftRows];
};

/// A lane has four columns of each of its token's vectors.
__device__ int lane_column() {
  return 4 * lane_id();
}

__device__ void copy_vector(float* to, const float* from) {
  store(to + lane_column(), load<4>(from + lane_column()));
}

__device__ Floats<4> scaled(Floats<4> x, float factor) {
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    x[c] *= factor;
  }
  return x;
}

/// While the tokens are read, each warp has one of these parts, of every other token.
enum Part { kQuery, kKey, kValue, kGates, kParts };

__device__ Part own_part() {
  return static_cast<Part>(warp_id() % kParts);
}

/// The lane's first column in the projection, unless its part is the gates.
__device__ int conv_column(const StepToken& first) {
  const Part part = own_part();
  return lane_column() + (part == kQuery ? first.query_start()
                          : part == kKey ? first.key_start()
                                         : first.value_start());
}

/// Brings the conv's window and taps, and the norm's weight, as far as L2.
__device__ void prefetch_small_inputs(const StepToken& first, int column) {
  if (own_part() == kGates) {
    prefetch(first.op.norm + lane_column());
    return;
  }
  prefetch(first.op.conv + int64_t{column} * kConvWidth);
  for (int back = 1; back < kConvWidth; ++back) {
    prefetch(first.window(back) + column);
  }
}

/// The draft's own tokens are in the projection, and those before them in the window.
__device__ Floats<4> convolve(const StepToken& first, int column, int ahead) {
  Floats<4> inputs[kConvWidth];
#pragma unroll
  for (int tap = 0; tap < kConvWidth; ++tap) {
    const int index = ahead + tap - (kConvWidth - 1);
    const Bf16* row = index >= 0 ? first.op.projected.row(first.row + index) : first.window(-index);
    inputs[tap] = load<4>(row + column);
  }
  Floats<4> result;
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const Floats<kConvWidth> taps =
        load<kConvWidth>(first.op.conv + int64_t{column + c} * kConvWidth);
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < kConvWidth; ++tap) {
      sum = fmaf(taps[tap], inputs[tap][c], sum);
    }
    result[c] = Bf16{silu(sum)};
  }
  return result;
}

__device__ void read_part(const StepToken& first, int column, int ahead, int entry,
                          Shared& shared) {
  const Part part = own_part();
  if (part == kGates) {
    const int64_t offset = ahead * first.op.projected.stride;
    const Floats<4> z = load<4>(first.z() + offset + lane_column());
    const float gate = (lane_id() == 0 ? first.a() : first.b())[offset];
    store(shared.z[ahead] + lane_column(), z);
    if (lane_id() == 0) {
      shared.g[ahead] = log_decay_step(gate, first.a_log, first.dt_bias);
    } else if (lane_id() == 1) {
      shared.beta[ahead] = sigmoid(gate);
    }
    return;
  }
  const Floats<4> x = convolve(first, column, ahead);
  const float squares = warp_reduce(dot(x, x)) + 1e-6F;
  float* destination = part == kQuery ? shared.queries[ahead]
                       : part == kKey ? shared.keys[entry]
                                      : shared.values[entry];
  const float scale = part == kValue ? 1.0F : rsqrtf(part == kQuery ? kWidth * squares : squares);
  store(destination + lane_column(), scaled(x, scale));
}

/// Lane l gets the warp's sum of values[l], for one shuffle a value instead of five.
template <int kCount>
__device__ float reduce_scatter(const Floats<kCount>& values) {
  if constexpr (kCount == 1) {
    return values[0];
  } else {
    constexpr int kHalf = kCount / 2;
    const bool is_upper = (lane_id() & kHalf) != 0;
    Floats<kHalf> kept;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const float low = values[i];
      const float high = values[kHalf + i];
      kept[i] = (is_upper ? high : low) + __shfl_xor_sync(kAllLanes, is_upper ? low : high, kHalf);
    }
    return reduce_scatter(kept);
  }
}

/// The products of a warp's token with every key up to its own, and its decay.
__device__ void relate_token(int pending, Shared& shared) {
  const int entry = pending + warp_id();
  const Floats<4> q = load<4>(shared.queries[warp_id()] + lane_column());
  const Floats<4> k = load<4>(shared.keys[entry] + lane_column());
  static_assert(2 * kEntries == kWarp);
  Floats<kWarp> products;
#pragma unroll
  for (int j = 0; j < kEntries; ++j) {
    const Floats<4> key = j <= entry ? load<4>(shared.keys[j] + lane_column()) : Floats<4>{};
    products[j] = dot(key, q);
    products[kEntries + j] = dot(key, k);
  }
  (lane_id() < kEntries ? shared.keys_q : shared.keys_k)[warp_id()][lane_id() % kEntries] =
      reduce_scatter(products);
  if (lane_id() == 0) {
    float log_decay = pending > 0 ? shared.log_decay[pending - 1] : 0.0F;
    for (int index = 0; index <= warp_id(); ++index) {
      log_decay += shared.g[index];
    }
    shared.log_decay[entry] = log_decay;
  }
}

/// What each token in turn writes and reads, in one column.
__device__ void resolve_column(int column, int pending, int tokens, Shared& shared) {
  for (int index = 0; index < tokens; ++index) {
    const int entry = pending + index;
    const float log_decay = shared.log_decay[entry];
    float recalled = exp_fast(log_decay) * shared.state_k[index][column];
    float read = exp_fast(log_decay) * shared.state_q[index][column];
#pragma unroll 4
    for (int j = 0; j < entry; ++j) {
      const float value = exp_fast(log_decay - shared.log_decay[j]) * shared.values[j][column];
      recalled += value * shared.keys_k[index][j];
      read += value * shared.keys_q[index][j];
    }
    const float written = shared.beta[index] * (shared.values[entry][column] - recalled);
    shared.values[entry][column] = written;
    shared.mixed[index][column] = read + written * shared.keys_q[index][entry];
  }
}

__device__ Floats<4> gated_output(const DeltaStep& op, const Shared& shared) {
  Floats<4> x = load<4>(shared.mixed[warp_id()] + lane_column());
  const Floats<4> z = load<4>(shared.z[warp_id()] + lane_column());
  const Floats<4> weight = load<4>(op.norm + lane_column());
  const float scale = rsqrtf(warp_reduce(dot(x, x)) / kWidth + op.eps);
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    x[c] = x[c] * scale * weight[c] * output_gate(z[c], op.sigmoid_gate);
  }
  return x;
}

__device__ DraftUpdate& update_of(const DeltaDraft& op, const StepToken& first, int ahead) {
  return op.updates[int64_t{first.row + ahead} * op.step.value_heads + first.head];
}

__global__ void __launch_bounds__(kStepThreads, 2)
    delta_draft_kernel(const __grid_constant__ DeltaDraft op, Output output) {
  __shared__ Shared shared;
  start_next_kernel();
  const StepToken first(op.step, op.width);
  const bool is_real = lane_id() < op.width && op.step.positions[first.row + lane_id()] >= 0;
  const int tokens = __popc(__ballot_sync(kAllLanes, is_real));
  const bool has_token = warp_id() < tokens;
  Bf16* result = output.row(first.row + warp_id()) + first.head * kWidth + lane_column();
  const auto pad = [&] {
    if (!has_token && warp_id() < op.width) {
      store(result, Floats<4>{});
    }
  };
  if (tokens == 0) {
    wait_for_earlier_kernels();
    pad();
    return;
  }

  // Earlier steps wrote these, so they can be on their way while the projection is still running.
  const HeldState state(first.state());
  const int column = conv_column(first);
  prefetch_small_inputs(first, column);
  const int pending = first.position % kPendingSteps;
  if (const PendingWrites& stored = op.pending[first.cache_index]; warp_id() < pending) {
    copy_vector(shared.keys[warp_id()], stored.keys[warp_id()]);
    copy_vector(shared.values[warp_id()], stored.values[warp_id()]);
    if (lane_id() == 0) {
      shared.log_decay[warp_id()] = stored.log_decay[warp_id()];
    }
  }
  first.prefetch_later_state(op.width);
  wait_for_earlier_kernels();

  for (int ahead = warp_id() / kParts; ahead < tokens; ahead += kMostDraftRows / kParts) {
    read_part(first, column, ahead, pending + ahead, shared);
  }
  __syncthreads();

  for (int index = 0; index < tokens; ++index) {
    state.multiply(shared.queries[index], shared.keys[pending + index], shared.state_q[index],
                   shared.state_k[index]);
  }
  if (has_token) {
    relate_token(pending, shared);
  }
  __syncthreads();

  if (threadIdx.x < kWidth) {
    resolve_column(threadIdx.x, pending, tokens, shared);
  }
  __syncthreads();

  pad();
  if (has_token) {
    const int entry = pending + warp_id();
    store(result, gated_output(op.step, shared));
    DraftUpdate& update = update_of(op, first, warp_id());
    copy_vector(update.key, shared.keys[entry]);
    copy_vector(update.value, shared.values[entry]);
    if (lane_id() == 0) {
      update.g = shared.g[warp_id()];
    }
  }
}

/// Blocks that share a key head write the same values.
__device__ void enter_in_window(const StepToken& token) {
  for (const int start : {token.query_start(), token.key_start(), token.value_start()}) {
    const int column = start + lane_column();
    store(token.window(0) + column, load<4>(token.op.projected.row(token.row) + column));
  }
}

/// As many as a kernel's 4 KiB of parameters hold.
struct Layers {
  static constexpr size_t kMost = 30;
  DeltaDraft all[kMost];
};
static_assert(sizeof(Layers) + sizeof(void*) <= 4096);

__global__ void __launch_bounds__(kStepThreads, 2)
    commit_kernel(const __grid_constant__ Layers layers, const int64_t* right) {
  __shared__ PendingWrites due;
  const DeltaDraft& op = layers.all[blockIdx.y];
  const StepToken first(op.step, op.width);
  wait_for_earlier_kernels();
  if (first.position < 0) {
    return;
  }
  const int tokens = 1 + static_cast<int>(right[first.row / op.width]);
  if (warp_id() < tokens && warp_id() >= tokens - kConvWidth) {
    enter_in_window(StepToken(op.step, op.width, warp_id()));
  }

  // A warp writes the entry of its own number. `oldest` is the token of entry 0: negative if that
  // came before the draft.
  PendingWrites& stored = op.pending[first.cache_index];
  const auto enter = [&](PendingWrites& into, int oldest) {
    const int index = oldest + warp_id();
    if (index < 0 || index >= tokens) {
      return;
    }
    copy_vector(into.keys[warp_id()], update_of(op, first, index).key);
    copy_vector(into.values[warp_id()], update_of(op, first, index).value);
    if (lane_id() == 0) {
      float log_decay = oldest < 0 ? stored.log_decay[-oldest - 1] : 0.0F;
      for (int earlier = max(oldest, 0); earlier <= index; ++earlier) {
        log_decay += update_of(op, first, earlier).g;
      }
      into.log_decay[warp_id()] = log_decay;
    }
  };

  const int pending = first.position % kPendingSteps;
  if (pending + tokens < kPendingSteps) {
    enter(stored, -pending);
    return;
  }
  HeldState state(first.state());
  if (warp_id() < pending) {
    copy_vector(due.keys[warp_id()], stored.keys[warp_id()]);
    copy_vector(due.values[warp_id()], stored.values[warp_id()]);
    if (lane_id() == 0) {
      due.log_decay[warp_id()] = stored.log_decay[warp_id()];
    }
  }
  enter(due, -pending);
  __syncthreads();
  state.apply(due, first.state());
  enter(stored, kPendingSteps - pending);
}

Grid grid_of(const DeltaDraft& op, size_t layers = 1) {
  return {dim3(op.step.rows / op.width * op.step.value_heads, layers), kStepThreads};
}

}  // namespace

void delta_draft(const DeltaDraft& op, Output output, cudaStream_t stream) {
  launch(delta_draft_kernel, grid_of(op), stream, op, output);
}

void commit_delta_drafts(std::span<const DeltaDraft> layers, const int64_t* right,
                         cudaStream_t stream) {
  for (size_t first = 0; first < layers.size(); first += Layers::kMost) {
    const size_t count = std::min(Layers::kMost, layers.size() - first);
    Layers some = {};
    std::copy_n(layers.begin() + first, count, some.all);
    launch(commit_kernel, grid_of(layers.front(), count), stream, some, right);
  }
}

}  // namespace inphase::kernels
