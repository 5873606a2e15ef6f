#pragma once

#include "core/types.h"

namespace inphase::ops {

/// SiLU(gate) * up, from [rows, 2 * width] with the gate first.
Tensor swiglu(const Tensor& gate_up);

namespace cuda {
Tensor swiglu(const Tensor& gate_up);
}  // namespace cuda

}  // namespace inphase::ops
