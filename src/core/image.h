#pragma once

#include <span>

#include "core/files.h"
#include "core/types.h"

namespace inphase {

/// An image in a sequence. It stands in for a grid of consecutive tokens, row by row. Copies share
/// the pixels, which never change.
struct Image {
  Tensor pixels;  // uint8 [height, width, 3] on the host: RGB, at the size that the model sees
  int64_t first_token = 0;
  int64_t rows = 0;
  int64_t columns = 0;

  int64_t tokens() const { return rows * columns; }
  int64_t end_token() const { return first_token + tokens(); }

  bool has_pixels_of(const Image& other) const;
  bool operator==(const Image& other) const {
    return first_token == other.first_token && has_pixels_of(other);
  }
};

/// A sequence's images, in order.
using Images = std::vector<Image>;

/// The first token at which two sequences differ in their images, or INT64_MAX. Ids alone cannot
/// tell, since all images have the same ones.
int64_t first_difference(std::span<const Image> a, std::span<const Image> b);

/// The images that begin before this token.
Images images_before(std::span<const Image> images, int64_t token);

/// M-RoPE's position of a text token, less its index. An image takes up only as many positions as
/// its longer side has tokens, so this is at most 0.
int32_t rope_shift(std::span<const Image> images, int64_t token);

// Serialisation for messages and checkpoints. Reading rejects sizes that do not fit together.
void to_json(Json& json, const Image& image);
void from_json(const Json& json, Image& image);

}  // namespace inphase
