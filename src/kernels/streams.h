#pragma once

#include "kernels/types.h"

// The element-wise work of gated residual streams, which lie side by side in a row.
namespace inphase::kernels {

struct Streams {
  int64_t rows;
  int count;
  int width;  // of one stream; a multiple of 8, at most 8192
};

/// mixed = the mean over the streams of sigmoid(logits) * x.
void mix_streams_forward(Streams op, Input x, Input logits, Output mixed, cudaStream_t stream);
void mix_streams_backward(Streams op, Input x, Input logits, Input d_mixed, Output d_x,
                          Output d_logits, cudaStream_t stream);

/// Each stream of `sum` is that of x, plus `update` times 2 sigmoid(its logit / count).
void add_to_streams_forward(Streams op, Input x, Input update, Input logits, Output sum,
                            cudaStream_t stream);

/// `d_logits` is [rows, count]. The gradient of x is `d_sum` itself.
void add_to_streams_backward(Streams op, Input update, Input logits, Input d_sum, Output d_update,
                             float* d_logits, cudaStream_t stream);

}  // namespace inphase::kernels
