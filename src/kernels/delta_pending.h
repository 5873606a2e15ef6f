#pragma once

namespace inphase::kernels {

inline constexpr int kPendingSteps = 8;

/// Decoding is bound by the bytes of the delta rule's state, and half of those are writes. So a
/// step only notes what it would add, and the state is brought up to date every kPendingSteps
/// positions. The token at position p is entry p % kPendingSteps. All zeros means that nothing is
/// pending.
struct alignas(16) PendingWrites {
  float keys[kPendingSteps][128];
  float values[kPendingSteps][128];
  float log_decay[kPendingSteps];  // the running sum of g since the state was written
};

}  // namespace inphase::kernels
