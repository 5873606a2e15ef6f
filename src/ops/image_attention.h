#pragma once

#include "ops/numerics.h"
#include "ops/segments.h"

namespace inphase::ops {

/// Bidirectional attention within each image, after rotate-half RoPE. From [patches, 3 * heads *
/// width] to [patches, heads * width]. `cos_sin` is float32 [patches, 2, width / 2].
Tensor image_attention(const Tensor& projected, const Tensor& cos_sin, const Segments& images,
                       Numerics numerics);

namespace cuda {
Tensor image_attention(const Tensor& projected, const Tensor& cos_sin, const Segments& images,
                       Numerics numerics);
}  // namespace cuda

}  // namespace inphase::ops
