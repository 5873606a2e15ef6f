#pragma once

#include "core/types.h"

namespace inphase::ops {

/// Prints a notice about how something is computed, once for each distinct message.
void say_once(const std::string& message);

/// Whether an op runs its CUDA kernel on `input`. Kernels take bfloat16, in the shapes that
/// `requirement` describes and `shape_fits` tests. When a GPU op must use its ATen reference
/// instead, this says so once, or refuses if INPHASE_FORBID_FALLBACK is set.
bool use_kernel(const char* op, const Tensor& input, bool shape_fits, const char* requirement);

}  // namespace inphase::ops
