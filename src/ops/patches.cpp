#include "ops/patches.h"

#include <cmath>

#include "core/device.h"

namespace inphase::ops {
namespace {

/// [points, entries]: the weights of linear interpolation at evenly spaced points, of which the
/// first and the last lie on an entry.
Tensor interpolation_weights(int64_t points, int64_t entries, const at::TensorOptions& options) {
  const Tensor places =
      at::arange(points, options) * (entries - 1) / std::max<int64_t>(points - 1, 1);
  return (1 - (places.unsqueeze(1) - at::arange(entries, options)).abs()).clamp_min(0);
}

}  // namespace

Patches::Patches(Images images, PatchShape shape, int64_t head_width, double rope_theta,
                 at::Device device)
    : images_(std::move(images)), shape_(shape) {
  std::vector<int32_t> edges = {0};
  Tensors places;
  for (const Image& image : images_) {
    const Tensors axes = {at::arange(image.rows * shape.merge, at::kFloat),
                          at::arange(image.columns * shape.merge, at::kFloat)};
    places.push_back(in_token_order(at::stack(at::meshgrid(axes, "ij"), 2)));
    edges.push_back(edges.back() + static_cast<int32_t>(places.back().size(0)));
  }
  segments_ = Segments(std::move(edges), device);

  // The first half of a head's pairs turns with the row, and the second with the column.
  const int64_t pairs = head_width / 2;
  const Tensor frequencies = 1 / at::pow(rope_theta, at::arange(0, pairs, 2, at::kFloat) / pairs);
  const Tensor angles = upload(at::cat(places), device).unsqueeze(2) * upload(frequencies, device);
  cos_sin_ = at::stack({angles.cos(), angles.sin()}, 1).flatten(2);
}

Tensor Patches::in_token_order(const Tensor& grid) const {
  const int64_t merge = shape_.merge;
  return grid.unflatten(1, {-1, merge}).unflatten(0, {-1, merge}).transpose(1, 2).flatten(0, 3);
}

Tensor Patches::values(at::ScalarType dtype) const {
  const auto [side, merge, frames] = shape_;
  Tensors all;
  for (const Image& image : images_) {
    all.push_back(upload(image.pixels, cos_sin_.device())
                      .view({image.rows, merge, side, image.columns, merge, side, 3})
                      .permute({0, 3, 1, 4, 6, 2, 5})
                      .reshape({-1, 3, 1, side * side}));
  }
  const Tensor scaled = at::cat(all).to(at::kFloat).div_(255).sub_(0.5).mul_(2).to(dtype);
  return scaled.expand({-1, -1, frames, -1}).flatten(1);
}

Tensor Patches::sample_table(const Tensor& table) const {
  const int64_t side = std::llround(std::sqrt(table.size(0)));
  Tensors all;
  // As two GEMMs, whose gradients repeat bit for bit where those of a gather would not.
  for (const Image& image : images_) {
    const auto weights = [&](int64_t tokens) {
      return interpolation_weights(tokens * shape_.merge, side, table.options());
    };
    const Tensor rows = at::mm(weights(image.rows), table.view({side, -1}));
    const Tensor across = weights(image.columns).expand({rows.size(0), -1, -1});
    all.push_back(in_token_order(at::bmm(across, rows.unflatten(1, {side, -1}))));
  }
  return at::cat(all);
}

}  // namespace inphase::ops
