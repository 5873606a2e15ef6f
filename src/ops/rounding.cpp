#include "ops/rounding.h"

namespace inphase::ops {
namespace {

constexpr double kGreatestLevel = 7;
constexpr double kLeastInt4Scale = 1e-5;

/// The greatest E4M3 value is 0.875 * 2^9.
Tensor power_of_two_scale(const Tensor& peak) {
  const auto [mantissa, exponent] = at::frexp(peak);
  const Tensor biased = (exponent + (mantissa > 0.875) + (127 - 9)).clamp_min(1);
  return at::bitwise_left_shift(biased, 23).view(at::kFloat);
}

/// Blocks span the dimensions `within`.
Tensor round_blocks(const Tensor& blocks, at::IntArrayRef within) {
  const Tensor wide = blocks.detach().to(at::kFloat);
  const Tensor scale = power_of_two_scale(wide.abs().amax(within, /*keepdim=*/true));
  return (wide / scale).to(at::kFloat8_e4m3fn).to(at::kFloat).mul_(scale).to(blocks.scalar_type());
}

int64_t shortfall(int64_t size, int64_t block) {
  return round_up(size, block) - size;
}

/// [blocks down, 128, blocks across, 128], padded with zeros.
Tensor in_squares(const Tensor& matrix) {
  const Tensor padded = at::constant_pad_nd(
      matrix, {0, shortfall(matrix.size(1), kFp8Block), 0, shortfall(matrix.size(0), kFp8Block)});
  return padded.unflatten(1, {-1, kFp8Block}).unflatten(0, {-1, kFp8Block});
}

}  // namespace

Tensor round_in_runs(const Tensor& x, int64_t dim, int64_t block) {
  const int64_t size = x.size(dim);
  const Tensor padded = at::constant_pad_nd(x.movedim(dim, -1), {0, shortfall(size, block)});
  const Tensor rounded = round_blocks(padded.unflatten(-1, {ceil_div(size, block), block}), -1);
  return rounded.flatten(-2).narrow(-1, 0, size).movedim(-1, dim).contiguous();
}

Tensor round_in_squares(const Tensor& matrix) {
  const Tensor rounded = round_blocks(in_squares(matrix), {1, 3}).flatten(2).flatten(0, 1);
  return rounded.narrow(0, 0, matrix.size(0)).narrow(1, 0, matrix.size(1)).contiguous();
}

Fp8Matrix::Fp8Matrix(const Tensor& matrix) {
  const Tensor blocks = in_squares(matrix).to(at::kFloat);
  const Tensor factors = power_of_two_scale(blocks.abs().amax({1, 3}, /*keepdim=*/true));
  codes = (blocks / factors).to(at::kFloat8_e4m3fn).flatten(2).flatten(0, 1);
  scales = factors.flatten(1);
}

Int4Matrix::Int4Matrix(const Tensor& matrix, int64_t group) {
  const Tensor groups = matrix.detach().to(at::kFloat).unflatten(1, {-1, group});
  const Tensor peaks = groups.abs().amax(2);
  // A GPU divides by a scalar through its reciprocal, which rounds differently from a CPU.
  const Tensor ideal = peaks / at::full_like(peaks, kGreatestLevel);
  scales = ideal.clamp_min(kLeastInt4Scale).to(matrix.scalar_type());
  levels = (groups / scales.unsqueeze(2))
               .round_()
               .clamp_(-kGreatestLevel, kGreatestLevel)
               .to(at::kChar)
               .flatten(1);
}

Tensor Int4Matrix::values() const {
  return (levels.unflatten(1, {scales.size(1), -1}) * scales.unsqueeze(2)).flatten(1);
}

}  // namespace inphase::ops
