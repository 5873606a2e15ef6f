#pragma once

#include "core/types.h"
#include "kernels/glu.h"

namespace inphase::ops {

using kernels::Glu;

/// SiLU(gate) * up, from [rows, 2 * width] with the gate first.
Tensor swiglu(const Tensor& gate_up);

/// Any gated linear unit. Each row is scaled by the float32 `factors` [rows], if defined.
Tensor scaled_glu(const Tensor& gate_up, const Tensor& factors, Glu glu);

namespace cuda {
Tensor swiglu(const Tensor& gate_up);
Tensor scaled_glu(const Tensor& gate_up, const Tensor& factors, Glu glu);
}  // namespace cuda

}  // namespace inphase::ops
