#pragma once

#include "core/types.h"

namespace inphase::ops {

/// A scope guard. ATen's flash backward adds atomically unless this process-wide switch is on.
class DeterministicAten {
 public:
  DeterministicAten() { at::globalContext().setDeterministicAlgorithms(true, /*warn_only=*/false); }
  DeterministicAten(const DeterministicAten&) = delete;
  DeterministicAten& operator=(const DeterministicAten&) = delete;
  ~DeterministicAten() { at::globalContext().setDeterministicAlgorithms(was_on_, only_warned_); }

 private:
  bool was_on_ = at::globalContext().deterministicAlgorithms();
  bool only_warned_ = at::globalContext().deterministicAlgorithmsWarnOnly();
};

}  // namespace inphase::ops
