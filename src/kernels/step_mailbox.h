#pragma once

#include "kernels/types.h"

// The first and last kernels of a decode step. They read and write pinned host memory themselves,
// because a copy between two graphs leaves the GPU idle for longer than either takes.
namespace inphase::kernels {

/// Steps use two host buffers in turn, so that the host can fill one while a step uses the other.
struct Mailbox {
  int32_t* host;  // [2, stride]
  int64_t stride;
  int32_t* turn;           // on the device: the buffer of the next step
  int32_t* latest_tokens;  // of each slot
  int rows;
};

/// Copies the first `count` values of the host's buffer to `inputs`, rounded up to a multiple of 4.
/// The first of them are the rows' slots, whose latest tokens go to `tokens`.
void fetch_step_inputs(const Mailbox& mailbox, int64_t count, int32_t* inputs, int32_t* tokens,
                       cudaStream_t stream);

/// Writes the tokens, and then their log-probabilities, over the start of the host's buffer. The
/// tokens become their slots' latest, and the turn passes.
void post_step_results(const Mailbox& mailbox, const int32_t* slots, const int32_t* tokens,
                       const float* logprobs, cudaStream_t stream);

}  // namespace inphase::kernels
