#pragma once

#include <limits>

#include "core/types.h"

namespace inphase::ops {

/// SiLU(gate) * up, from [rows, 2 * width] with the gate first.
Tensor swiglu(const Tensor& gate_up);

inline constexpr float kNoLimit = std::numeric_limits<float>::infinity();

/// SwiGLU with the gate clamped to at most `limit` and `up` to [-limit, limit]. Each row is scaled
/// by the float32 `factors` [rows], if defined.
Tensor scaled_swiglu(const Tensor& gate_up, const Tensor& factors, float limit);

namespace cuda {
Tensor swiglu(const Tensor& gate_up);
Tensor scaled_swiglu(const Tensor& gate_up, const Tensor& factors, float limit);
}  // namespace cuda

}  // namespace inphase::ops
