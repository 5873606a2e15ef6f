#include "kernels/common.cuh"
#include "kernels/step_mailbox.h"

namespace inphase::kernels {
namespace {

constexpr int kThreads = 256;

__global__ void fetch_inputs_kernel(Mailbox mailbox, int64_t count, int32_t* inputs,
                                    int32_t* tokens) {
  wait_for_earlier_kernels();
  const int64_t first = 4 * (int64_t{blockIdx.x} * kThreads + threadIdx.x);
  if (first >= count) {
    return;
  }
  // The host has rewritten these addresses since they were last read, so no cache may serve them.
  const int4 four =
      __ldcv(reinterpret_cast<const int4*>(mailbox.host + *mailbox.turn * mailbox.stride + first));
  *reinterpret_cast<int4*>(inputs + first) = four;
  const int32_t slots[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (first + i < mailbox.rows) {
      tokens[first + i] = mailbox.latest_tokens[slots[i]];
    }
  }
}

__global__ void post_results_kernel(Mailbox mailbox, const int32_t* slots, const int32_t* tokens,
                                    const float* logprobs) {
  wait_for_earlier_kernels();
  const int turn = *mailbox.turn;
  int32_t* results = mailbox.host + turn * mailbox.stride;
  for (int row = threadIdx.x; row < mailbox.rows; row += kThreads) {
    results[row] = mailbox.latest_tokens[slots[row]] = tokens[row];
    results[mailbox.rows + row] = __float_as_int(logprobs[row]);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    *mailbox.turn = 1 - turn;
  }
}

}  // namespace

void fetch_step_inputs(const Mailbox& mailbox, int64_t count, int32_t* inputs, int32_t* tokens,
                       cudaStream_t stream) {
  launch(fetch_inputs_kernel, {dim3(blocks_for(count, 4 * kThreads)), kThreads}, stream, mailbox,
         count, inputs, tokens);
}

void post_step_results(const Mailbox& mailbox, const int32_t* slots, const int32_t* tokens,
                       const float* logprobs, cudaStream_t stream) {
  launch(post_results_kernel, {dim3(1), kThreads}, stream, mailbox, slots, tokens, logprobs);
}

}  // namespace inphase::kernels
