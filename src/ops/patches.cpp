#include "ops/patches.h"

#include <cmath>

#include "core/autograd.h"
#include "core/device.h"
#include "ops/deterministic_aten.h"
#include "ops/dispatch.h"

namespace inphase::ops {
namespace {

/// [points, entries]: the weights of linear interpolation at evenly spaced points, of which the
/// first and the last lie on an entry.
Tensor interpolation_weights(int64_t points, int64_t entries, const at::TensorOptions& options) {
  const Tensor places =
      at::arange(points, options) * (entries - 1) / std::max<int64_t>(points - 1, 1);
  return (1 - (places.unsqueeze(1) - at::arange(entries, options)).abs()).clamp_min(0);
}

Tensor flash_within_images(const Tensor& q, const Tensor& k, const Tensor& v,
                           const Segments& images, Numerics numerics) {
  const Tensors inputs = {q.detach(), k.detach(), v.detach()};
  const Tensor& edges = images.device_boundaries;
  Tensor output;
  Tensor log_sums;
  std::tie(output, log_sums, std::ignore, std::ignore, std::ignore) = at::_flash_attention_forward(
      inputs[0], inputs[1], inputs[2], edges, edges, images.max_length, images.max_length,
      /*dropout_p=*/0.0, /*is_causal=*/false, /*return_debug_mask=*/false);
  if (needs_backward({q, k, v})) {
    const auto backward = [inputs, edges, log_sums, numerics, longest = images.max_length,
                           kept = output.detach()](const Tensors& grads) {
      std::optional<DeterministicAten> deterministic;
      if (numerics == Numerics::kExact) {
        deterministic.emplace();
      }
      const Tensor no_dropout = at::zeros({2}, edges.options().dtype(at::kLong)).view(at::kUInt64);
      const auto [d_q, d_k, d_v] = at::_flash_attention_backward(
          grads[0].contiguous(), inputs[0], inputs[1], inputs[2], kept, log_sums, edges, edges,
          longest, longest, /*dropout_p=*/0.0, /*is_causal=*/false, no_dropout, no_dropout);
      return Tensors{d_q, d_k, d_v};
    };
    record_backward("ImageAttention", {q, k, v}, {output}, backward);
  }
  return output;
}

Tensor reference_within_images(const Tensor& q, const Tensor& k, const Tensor& v,
                               const Segments& images) {
  Tensors outputs;
  for (int64_t image = 0; image < images.count(); ++image) {
    const auto own = [&](const Tensor& all) {
      const Tensor rows = all.narrow(0, images.boundaries[image], images.length(image));
      return widen(rows).transpose(0, 1).unsqueeze(0);
    };
    outputs.push_back(at::scaled_dot_product_attention(own(q), own(k), own(v))[0].transpose(0, 1));
  }
  return at::cat(outputs).to(v.scalar_type());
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
  rotations_ = at::complex(angles.cos(), angles.sin()).view({count(), 1, 1, pairs});
}

Tensor Patches::in_token_order(const Tensor& grid) const {
  const int64_t merge = shape_.merge;
  return grid.unflatten(1, {-1, merge}).unflatten(0, {-1, merge}).transpose(1, 2).flatten(0, 3);
}

Tensor Patches::values(at::ScalarType dtype) const {
  const auto [side, merge, frames] = shape_;
  Tensors all;
  for (const Image& image : images_) {
    all.push_back(upload(image.pixels, rotations_.device())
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

Tensor Patches::attend(const Tensor& projected, Numerics numerics) const {
  const int64_t pairs = rotations_.size(3);
  const Tensors parts = projected.view({count(), 3, -1, 2 * pairs}).split_with_sizes({2, 1}, 1);

  // Rotate-half RoPE as one complex product. That interleaves the halves of queries and keys alike,
  // which leaves their dot products as they were.
  const Tensor halves = parts[0].unflatten(3, {2, pairs}).transpose(3, 4);
  const Tensor wide =
      halves.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true, at::MemoryFormat::Contiguous);
  const Tensors rotated = at::view_as_real(at::view_as_complex(wide) * rotations_)
                              .flatten(3)
                              .to(projected.scalar_type())
                              .unbind(1);
  const Tensor v = parts[1].squeeze(1);
  const bool is_fused = use_kernel("vision attention", projected, pairs % 4 == 0 && pairs <= 128,
                                   "heads whose width is a multiple of 8, up to 256");
  return (is_fused ? flash_within_images(rotated[0], rotated[1], v, segments_, numerics)
                   : reference_within_images(rotated[0], rotated[1], v, segments_))
      .flatten(1);
}

}  // namespace inphase::ops
