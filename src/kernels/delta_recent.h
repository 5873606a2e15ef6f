#pragma once

#include "kernels/chunk.h"

// The recent tokens that decode keeps beside the recurrent state, for one value head.
namespace inphase::kernels {

inline constexpr int kPendingSteps = 8;
inline constexpr int kMostDraftRows = 8;  // per sequence, in a speculative step

/// Decoding is bound by the bytes of the delta rule's state, and half of those are writes. So a
/// step only records what it would add, and the state is brought up to date every kPendingSteps
/// positions. The token at position p is entry p % kPendingSteps. All zeros means that nothing is
/// pending.
struct alignas(16) PendingWrites {
  float keys[kPendingSteps][128];
  float values[kPendingSteps][128];
  float log_decay[kPendingSteps];  // the running sum of g since the state was written
};

/// In exact mode a step repeats the trainer's arithmetic for the chunk that its token is in. The
/// state stays at that chunk's start until the chunk is full. The token at position p is row
/// p % kChunkRows, and the 16-bit values are bfloat16.
struct alignas(16) OpenChunk {
  uint16_t keys[kChunkRows][128];
  uint16_t values[kChunkRows][128];
  uint16_t state[128 * 128];  // rounded as the tensor cores take it, which halves a step's reads
  float g[kChunkRows];
  float beta[kChunkRows];
};

}  // namespace inphase::kernels
