#pragma once

#include "kernels/mma.cuh"

namespace inphase::kernels {

/// An mbarrier in shared memory. A phase completes once all arrivals and expected bytes are in.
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

  /// Arrives once this thread's outstanding cp.async copies have completed.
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
