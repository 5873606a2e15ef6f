#pragma once

namespace inphase::ops {

/// While one lives, this thread's GEMMs on the CPU run on our own kernel and never on BLAS, whose
/// rounding of a row depends on the other rows.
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
