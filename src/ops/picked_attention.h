#pragma once

#include "ops/attention.h"

namespace inphase::ops {

/// `attention`, but each row attends only to its `picks` [rows, any]: rows of the cache if there is
/// one and otherwise of the batch, or -1 for none. All heads share the picks.
Tensor picked_attention(const Tensor& projected, const AttentionWeights& weights,
                        const AttentionShape& shape, const Batch& batch,
                        const AttentionCache& cache, const Tensor& picks);

}  // namespace inphase::ops
