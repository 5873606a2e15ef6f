#pragma once

namespace inphase::ops {

/// A scope guard that routes this thread's CPU GEMMs to our own kernel. BLAS is not
/// batch-invariant: its rounding of a row depends on the other rows.
class BatchInvariantCpuGemms {
 public:
  BatchInvariantCpuGemms() { ++depth_; }
  ~BatchInvariantCpuGemms() { --depth_; }
  BatchInvariantCpuGemms(const BatchInvariantCpuGemms&) = delete;
  BatchInvariantCpuGemms& operator=(const BatchInvariantCpuGemms&) = delete;

  static bool are_on() { return depth_ > 0; }

 private:
  static inline thread_local int depth_ = 0;
};

}  // namespace inphase::ops
