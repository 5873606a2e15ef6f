#include "ops/streams.h"

#include "core/autograd.h"
#include "kernels/streams.h"
#include "ops/cuda/views.h"

namespace inphase::ops::cuda {
namespace {

kernels::Streams describe_streams(const Tensor& x, int64_t streams) {
  return {x.size(0), narrow_int(streams), narrow_int(x.size(1) / streams)};
}

}  // namespace

Tensor mix_streams(const Tensor& x, const Tensor& logits, int64_t streams) {
  const kernels::Streams op = describe_streams(x, streams);
  Tensor mixed = empty(x, {op.rows, op.width});
  kernels::mix_streams_forward(op, input(x), input(logits), output(mixed), stream());
  if (needs_backward({x, logits})) {
    record_backward("MixStreams", {x, logits}, {mixed}, [op, x, logits](const Tensors& grads) {
      const Tensor d_mixed = with_aligned_rows(grads[0]);
      const Tensor d_x = empty(x, x.sizes());
      const Tensor d_logits = empty(x, x.sizes());
      kernels::mix_streams_backward(op, input(x), input(logits), input(d_mixed), output(d_x),
                                    output(d_logits), stream());
      return Tensors{d_x, d_logits};
    });
  }
  return mixed;
}

Tensor add_to_streams(const Tensor& x, const Tensor& update, const Tensor& logits) {
  const kernels::Streams op = describe_streams(x, logits.size(1));
  // The kernels read logits one by one, so they may be any columns of a wider tensor.
  const kernels::Input gates = {static_cast<const kernels::Bf16*>(logits.const_data_ptr()),
                                logits.stride(0)};
  TORCH_CHECK(logits.stride(1) == 1, "logits need dense rows");
  Tensor sum = empty(x, x.sizes());
  kernels::add_to_streams_forward(op, input(x), input(update), gates, output(sum), stream());
  if (needs_backward({x, update, logits})) {
    const auto backward = [op, update, logits, gates](const Tensors& grads) {
      const Tensor d_sum = with_aligned_rows(grads[0]);
      const Tensor d_update = empty(update, update.sizes());
      const Tensor d_logits = empty(logits, logits.sizes(), at::kFloat);
      kernels::add_to_streams_backward(op, input(update), gates, input(d_sum), output(d_update),
                                       pointer(d_logits), stream());
      return Tensors{d_sum, d_update, d_logits.to(logits.scalar_type())};
    };
    record_backward("AddToStreams", {x, update, logits}, {sum}, backward);
  }
  return sum;
}

}  // namespace inphase::ops::cuda
