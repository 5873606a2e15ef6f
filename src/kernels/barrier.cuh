#pragma once

#include "kernels/mma.cuh"

namespace inphase::kernels {

/// In shared memory. Completes a phase once it has had its arrivals, and the bytes that they
/// announced.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  /// On Hopper only.
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Arrives once the pieces that this thread has begun to fetch are there.
  __device__ void arrive_after_fetches() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  /// Phases count from 0.
  __device__ void wait(int phase) {
#if __CUDA_ARCH__ >= 900
#define INPHASE_POLL "mbarrier.try_wait"
#else
#define INPHASE_POLL "mbarrier.test_wait"
#endif
    asm volatile("{ .reg .pred done; AGAIN: " INPHASE_POLL
                 ".parity.shared.b64 done, [%0], %1; @!done bra AGAIN; }" ::"r"(address()),
                 "r"(phase & 1)
                 : "memory");
#undef INPHASE_POLL
  }

  __device__ uint32_t address() const {
    return shared_address(&state_);
  }

 private:
  uint64_t state_;
};

}  // namespace inphase::kernels
