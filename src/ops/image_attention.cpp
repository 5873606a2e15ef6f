#include "ops/image_attention.h"

#include "ops/dispatch.h"

namespace inphase::ops {

Tensor image_attention(const Tensor& projected, const Tensor& cos_sin, const Segments& images,
                       [[maybe_unused]] Numerics numerics) {
  const int64_t width = 2 * cos_sin.size(2);
  if constexpr (kCudaBuilt) {
    if (use_kernel("vision attention", projected, width % 8 == 0 && width <= 128,
                   "heads whose width is a multiple of 8, up to 128")) {
      return cuda::image_attention(projected, cos_sin, images, numerics);
    }
  }
  // Each is [heads, patches, width].
  const Tensors parts =
      widen(projected).unflatten(1, {3, -1, width}).permute({1, 2, 0, 3}).unbind();
  const auto rotated = [&](const Tensor& heads) {
    const Tensors halves = heads.chunk(2, 2);
    const Tensor cos = cos_sin.select(1, 0);
    const Tensor sin = cos_sin.select(1, 1);
    return at::cat({halves[0] * cos - halves[1] * sin, halves[1] * cos + halves[0] * sin}, 2);
  };
  const Tensor q = rotated(parts[0]);
  const Tensor k = rotated(parts[1]);
  Tensors outputs;
  for (int64_t image = 0; image < images.count(); ++image) {
    const auto own = [&](const Tensor& all) {
      return all.narrow(1, images.boundaries[image], images.length(image)).unsqueeze(0);
    };
    outputs.push_back(
        at::scaled_dot_product_attention(own(q), own(k), own(parts[2]))[0].transpose(0, 1));
  }
  return at::cat(outputs).flatten(1).to(projected.scalar_type());
}

}  // namespace inphase::ops
