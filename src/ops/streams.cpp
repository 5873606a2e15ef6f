#include "ops/streams.h"

#include "ops/dispatch.h"
#include "ops/norm.h"

namespace inphase::ops {
namespace {

[[maybe_unused]] bool use_stream_kernels(const Tensor& x, int64_t streams) {
  return use_kernel("gated residual", x, norm_has_kernels(x.size(1) / streams),
                    "a width of at most 8192 that is a multiple of 8");
}

}  // namespace

Tensor mix_streams(const Tensor& x, const Tensor& logits, int64_t streams) {
  if constexpr (kCudaBuilt) {
    if (use_stream_kernels(x, streams)) {
      return cuda::mix_streams(x, logits, streams);
    }
  }
  return (widen(logits).sigmoid() * x).unflatten(1, {streams, -1}).mean(1).to(x.scalar_type());
}

Tensor add_to_streams(const Tensor& x, const Tensor& update, const Tensor& logits) {
  const int64_t streams = logits.size(1);
  if constexpr (kCudaBuilt) {
    if (use_stream_kernels(x, streams)) {
      return cuda::add_to_streams(x, update, logits);
    }
  }
  const Tensor weights = 2 * at::sigmoid(widen(logits) / streams);
  return at::addcmul(x.unflatten(1, {streams, -1}), weights.unsqueeze(2), update.unsqueeze(1))
      .flatten(1)
      .to(x.scalar_type());
}

}  // namespace inphase::ops
