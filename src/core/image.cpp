#include "core/image.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace inphase {

bool Image::has_pixels_of(const Image& other) const {
  if (pixels.sizes() != other.pixels.sizes()) {
    return false;
  }
  const auto* own = pixels.const_data_ptr<uint8_t>();
  const auto* theirs = other.pixels.const_data_ptr<uint8_t>();
  if (own == theirs) {
    return true;
  }
  // Pages and screenshots often begin alike, so a look at scattered bytes comes first.
  constexpr size_t kProbeStride = 1021;
  const size_t bytes = pixels.nbytes();
  for (size_t index = 0; index < bytes; index += kProbeStride) {
    if (own[index] != theirs[index]) {
      return false;
    }
  }
  return std::memcmp(own, theirs, bytes) == 0;
}

int64_t first_difference(std::span<const Image> a, std::span<const Image> b) {
  const auto [in_a, in_b] = std::ranges::mismatch(a, b);
  return std::min(in_a == a.end() ? INT64_MAX : in_a->first_token,
                  in_b == b.end() ? INT64_MAX : in_b->first_token);
}

Images images_before(std::span<const Image> images, int64_t token) {
  return {images.begin(), std::ranges::lower_bound(images, token, {}, &Image::first_token)};
}

int32_t rope_shift(std::span<const Image> images, int64_t token) {
  int64_t shift = 0;
  for (const Image& image : images) {
    shift += image.end_token() <= token ? std::max(image.rows, image.columns) - image.tokens() : 0;
  }
  return static_cast<int32_t>(shift);
}

void to_json(Json& json, const Image& image) {
  const auto* bytes = image.pixels.const_data_ptr<uint8_t>();
  json = {{"pixels", Json::binary({bytes, bytes + image.pixels.numel()})},
          {"height", image.pixels.size(0)},
          {"width", image.pixels.size(1)},
          {"first_token", image.first_token},
          {"rows", image.rows},
          {"columns", image.columns}};
}

void from_json(const Json& json, Image& image) {
  const auto size = [&](const char* key) { return int64_t{json.at(key).get<int32_t>()}; };
  const std::vector<uint8_t>& bytes = json.at("pixels").get_binary();
  require(size("height") > 0 && size("width") > 0 && bytes.size() % 3 == 0 &&
              size("height") * size("width") == std::ssize(bytes) / 3,
          "an image's size does not fit its pixels");
  image = {at::empty({size("height"), size("width"), 3}, at::kByte), size("first_token"),
           size("rows"), size("columns")};
  std::ranges::copy(bytes, image.pixels.data_ptr<uint8_t>());
}

}  // namespace inphase
