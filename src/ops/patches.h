#pragma once

#include "core/image.h"
#include "ops/image_attention.h"

// The input of a vision transformer (ViT). Its rows are the patches of one or more images.
namespace inphase::ops {

struct PatchShape {
  int64_t side;    // of a patch, in pixels
  int64_t merge;   // a token is made of a square of patches, with this many on a side
  int64_t frames;  // of a patch of video. An image is repeated that often.

  int64_t token_side() const { return side * merge; }
};

/// The patches of some images. Those of one token are consecutive.
class Patches {
 public:
  Patches(Images images, PatchShape shape, int64_t head_width, double rope_theta,
          at::Device device);

  int64_t count() const { return segments_.rows(); }

  /// [patches, 3 * frames * side * side], from -1 to 1.
  Tensor values(at::ScalarType dtype) const;

  /// [patches, width]: a square table [entries, width], stretched bilinearly over each image.
  Tensor sample_table(const Tensor& table) const;

  /// Attention within each image, with RoPE by row and column.
  Tensor attend(const Tensor& projected, Numerics numerics) const {
    return image_attention(projected, cos_sin_, segments_, numerics);
  }

 private:
  /// From [patch rows, patch columns, n] to [patches, n].
  Tensor in_token_order(const Tensor& grid) const;

  Images images_;
  PatchShape shape_;
  Segments segments_;
  Tensor cos_sin_;  // float32 [patches, 2, head width / 2]
};

}  // namespace inphase::ops
