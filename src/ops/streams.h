#pragma once

#include "core/types.h"

// Reading from and writing to gated residual streams. `x` is [rows, streams * width].
namespace inphase::ops {

/// [rows, width]: the mean over the streams of sigmoid(logits) * x. The logits are shaped like x.
Tensor mix_streams(const Tensor& x, const Tensor& logits, int64_t streams);

/// Adds `update` [rows, width] to each stream, times 2 sigmoid(logit / streams). The logits are
/// [rows, streams].
Tensor add_to_streams(const Tensor& x, const Tensor& update, const Tensor& logits);

namespace cuda {
Tensor mix_streams(const Tensor& x, const Tensor& logits, int64_t streams);
Tensor add_to_streams(const Tensor& x, const Tensor& update, const Tensor& logits);
}  // namespace cuda

}  // namespace inphase::ops
