#pragma once

#include <limits>

#include "core/types.h"

namespace inphase::ops {

/// SiLU(gate) * up, from [rows, 2 * width] with the gate first.
Tensor swiglu(const Tensor& gate_up);

inline constexpr float kNoLimit = std::numeric_limits<float>::infinity();

/// The same with the gate cut off at `limit` and `up` at both signs of it, and times the float32
/// `factors` [rows] if those are defined.
Tensor scaled_swiglu(const Tensor& gate_up, const Tensor& factors, float limit);

namespace cuda {
/// Records the gradient of a result that was computed elsewhere.
void record_swiglu(const Tensor& gate_up, const Tensor& result);
Tensor swiglu(const Tensor& gate_up);
Tensor scaled_swiglu(const Tensor& gate_up, const Tensor& factors, float limit);
}  // namespace cuda

}  // namespace inphase::ops
