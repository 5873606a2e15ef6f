#include "ops/image_attention.h"

#include <cmath>

#include "core/autograd.h"
#include "kernels/patch_rope.h"
#include "ops/cuda/softmax_attention.h"
#include "ops/cuda/views.h"

namespace inphase::ops::cuda {

Tensor image_attention(const Tensor& projected, const Tensor& cos_sin, const Segments& images,
                       Numerics numerics) {
  const int64_t rows = projected.size(0);
  const int64_t width = 2 * cos_sin.size(2);
  const int64_t heads = projected.size(1) / (3 * width);
  const int64_t padded_width = width <= 64 ? 64 : 128;
  const auto rope = [=] {
    return kernels::PatchRope{
        .cos_sin = pointer(cos_sin),
        .rows = rows,
        .heads = narrow_int(heads),
        .pairs = narrow_int(width / 2),
        .padded_width = narrow_int(padded_width),
        .query_scale = std::sqrt(static_cast<float>(padded_width) / static_cast<float>(width))};
  };
  const Tensors parts = empty(projected, {3, rows, heads, padded_width}).unbind();
  kernels::patch_rope_forward(rope(), input(projected),
                              {output(parts[0]), output(parts[1]), output(parts[2])}, stream());
  const SoftmaxAttention attention(parts[0], parts[1], parts[2], images, images, numerics,
                                   /*window=*/0, kernels::AttentionMask::kNone);
  Tensor result = attention.output().narrow(2, 0, width).flatten(1).detach();
  if (needs_backward({projected})) {
    record_backward("ImageAttention", {projected}, {result}, [=](const Tensors& grads) {
      const Tensor d_result = grads[0].unflatten(1, {heads, width});
      const auto [d_q, d_k, d_v] = attention.backward(with_aligned_rows(
          width == padded_width ? d_result
                                : at::constant_pad_nd(d_result, {0, padded_width - width})));
      const Tensor d_projected = empty(d_q, {rows, 3 * heads * width});
      kernels::patch_rope_backward(rope(), {output(d_q), output(d_k), output(d_v)},
                                   output(d_projected), stream());
      return Tensors{d_projected};
    });
  }
  return result;
}

}  // namespace inphase::ops::cuda
