#pragma once

#include "kernels/types.h"

namespace inphase::kernels {

/// Adds up the rows of the dense `parts` [count, width], in a fixed order.
void sum_parts(const float* parts, int count, int width, float* sums, cudaStream_t stream);

}  // namespace inphase::kernels
