#pragma once

#include "core/types.h"

namespace inphase::ops {

/// From logits [rows, n, n] to matrices whose rows and columns each add up to nearly 1: a softmax
/// of each row, and then rounds that normalise the rows and the columns in turn.
Tensor sinkhorn(const Tensor& logits, int64_t rounds, float eps);

namespace cuda {
bool sinkhorn_has_kernels(const Tensor& logits, int64_t rounds);
Tensor sinkhorn(const Tensor& logits, int64_t rounds, float eps);
}  // namespace cuda

}  // namespace inphase::ops
