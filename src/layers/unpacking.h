#pragma once

#include "layers/parameter.h"

namespace inphase {

/// The memory of the temporary copy into which a large GEMM widens a packed weight. The backward
/// pass of FP8 then transposes that.
inline int64_t unpacking_bytes(const Parameters& parameters, bool with_backward) {
  int64_t most = 0;
  for (const Parameter& parameter : parameters) {
    const ParameterSpec& spec = parameter.spec();
    const int64_t each = static_cast<int64_t>(parameter.options().dtype().itemsize()) +
                         (with_backward && spec.quantisation.rounds_activations() ? 1 : 0);
    most = std::max(most, parameter.is_packed() ? c10::multiply_integers(spec.shape) * each : 0);
  }
  return most;
}

}  // namespace inphase
