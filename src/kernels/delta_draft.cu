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

/// The draft's own earlier tokens are in the projection, and those before them in the window.
__device__ Floats<4> convolve(const StepToken& token, int start) {
  const int column = start + lane_column();
  Floats<4> inputs[kConvWidth];
#pragma unroll
  for (int tap = 0; tap < kConvWidth; ++tap) {
    const int back = kConvWidth - 1 - tap;
    const Bf16* row =
        back <= warp_id() ? token.op.projected.row(token.row - back) : token.window(back);
    inputs[tap] = load<4>(row + column);
  }
  Floats<4> result;
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const Floats<kConvWidth> taps =
        load<kConvWidth>(token.op.conv + int64_t{column + c} * kConvWidth);
    float sum = 0;
#pragma unroll
    for (int tap = 0; tap < kConvWidth; ++tap) {
      sum = fmaf(taps[tap], inputs[tap][c], sum);
    }
    result[c] = Bf16{silu(sum)};
  }
  return result;
}

__device__ void read_token(const StepToken& token, int entry, Shared& shared) {
  const Floats<4> q = convolve(token, token.query_start());
  const Floats<4> k = convolve(token, token.key_start());
  const Floats<4> v = convolve(token, token.value_start());
  const float g = token.g();
  const float beta = token.beta();
  const float query_scale = rsqrtf(kWidth * (warp_reduce(dot(q, q)) + 1e-6F));
  const float key_scale = rsqrtf(warp_reduce(dot(k, k)) + 1e-6F);
  store(shared.queries[warp_id()] + lane_column(), scaled(q, query_scale));
  store(shared.keys[entry] + lane_column(), scaled(k, key_scale));
  store(shared.values[entry] + lane_column(), v);
  if (lane_id() == 0) {
    shared.g[warp_id()] = g;
    shared.beta[warp_id()] = beta;
  }
}

/// The products of a warp's token with every key up to its own, and its decay.
__device__ void relate_token(int pending, Shared& shared) {
  const int entry = pending + warp_id();
  const Floats<4> q = load<4>(shared.queries[warp_id()] + lane_column());
  const Floats<4> k = load<4>(shared.keys[entry] + lane_column());
#pragma unroll 4
  for (int j = 0; j <= entry; ++j) {
    const Floats<4> key = load<4>(shared.keys[j] + lane_column());
    const float with_q = warp_reduce(dot(key, q));
    const float with_k = warp_reduce(dot(key, k));
    if (lane_id() == 0) {
      shared.keys_q[warp_id()][j] = with_q;
      shared.keys_k[warp_id()][j] = with_k;
    }
  }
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

__device__ Floats<4> gated_output(const StepToken& token, const Shared& shared) {
  Floats<4> x = load<4>(shared.mixed[warp_id()] + lane_column());
  const Floats<4> z = load<4>(token.z() + lane_column());
  const Floats<4> weight = load<4>(token.op.norm + lane_column());
  const float scale = rsqrtf(warp_reduce(dot(x, x)) / kWidth + token.op.eps);
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    x[c] = x[c] * scale * weight[c] * silu(z[c]);
  }
  return x;
}

__device__ DraftUpdate& update_of(const DeltaDraft& op, const StepToken& first, int ahead) {
  return op.updates[int64_t{first.row + ahead} * op.step.value_heads + first.head];
}

__global__ void __launch_bounds__(kStepThreads, 2)
    delta_draft_kernel(const __grid_constant__ DeltaDraft op, Output output) {
  __shared__ Shared shared;
  const StepToken first(op.step, op.width);
  const StepToken token(op.step, op.width, min(warp_id(), op.width - 1));
  const bool is_real = lane_id() < op.width && op.step.positions[first.row + lane_id()] >= 0;
  const int tokens = __popc(__ballot_sync(kAllLanes, is_real));
  const bool has_token = warp_id() < tokens;
  Bf16* result = output.row(token.row) + token.head * kWidth + lane_column();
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
  const int pending = first.position % kPendingSteps;
  if (const PendingWrites& stored = op.pending[first.cache_index]; warp_id() < pending) {
    copy_vector(shared.keys[warp_id()], stored.keys[warp_id()]);
    copy_vector(shared.values[warp_id()], stored.values[warp_id()]);
    if (lane_id() == 0) {
      shared.log_decay[warp_id()] = stored.log_decay[warp_id()];
    }
  }
  wait_for_earlier_kernels();

  const int entry = pending + warp_id();
  if (has_token) {
    read_token(token, entry, shared);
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
    store(result, gated_output(token, shared));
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
