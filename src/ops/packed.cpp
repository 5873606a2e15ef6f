#include "ops/packed.h"

#include <ATen/Parallel.h>

#include <array>

#include "ops/adamw.h"
#include "ops/batch_invariance.h"
#include "ops/dispatch.h"
#include "ops/gemm.h"
#include "ops/rounding.h"

namespace inphase::ops {
namespace {

constexpr int64_t kCachedValues = int64_t{1} << 19;

/// Unpacks each byte into two four-bit values.
Tensor nibbles(const Tensor& bytes) {
  return at::stack({bytes & 15, at::bitwise_right_shift(bytes, 4)}, 2).flatten(1);
}

Tensor decode(const Tensor& bytes, Encoding encoding) {
  if (encoding == Encoding::kFp8) {
    return bytes.view(at::kFloat8_e4m3fn).to(at::kFloat);
  }
  if (encoding == Encoding::kInt4) {
    return nibbles(bytes).to(at::kFloat) - 8;
  }
  const Tensor magnitudes = at::tensor({0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F});
  return at::cat({magnitudes, -magnitudes}).to(bytes.device()).take(nibbles(bytes).to(at::kLong));
}

Tensor rounded_like(const Tensor& products, Encoding encoding, at::ScalarType scale_dtype) {
  return encoding == Encoding::kInt4 ? products.to(scale_dtype) : products;
}

/// Float32 products of codes and scales, in one pass. `scales` has a row for each row of `codes`.
template <int kPerByte>
Tensor multiply_on_cpu(const Packing& packing, const Tensor& codes, const Tensor& scales) {
  using Values = std::array<float, kPerByte>;
  const Tensor of_bytes = decode(at::arange(256).to(at::kByte).unsqueeze(0), packing.encoding);
  const auto* table = static_cast<const Values*>(of_bytes.const_data_ptr());
  Tensor products = at::empty({codes.size(0), packing.columns}, at::kFloat);
  const int64_t row_bytes = packing.columns / kPerByte;
  const int64_t block_bytes = packing.block_columns / kPerByte;
  const auto bytes = codes.accessor<uint8_t, 2>();
  const auto factors = scales.accessor<float, 2>();
  float* const first_product = products.data_ptr<float>();
  at::parallel_for(0, codes.size(0), 16, [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
      float* out = first_product + row * packing.columns;
      const uint8_t* own = bytes[row].data();
      for (int64_t byte = 0, block = 0; byte < row_bytes; ++block) {
        const float factor = factors[row][block];
        for (const int64_t last = std::min(byte + block_bytes, row_bytes); byte < last; ++byte) {
          const Values values = table[own[byte]];
          *out++ = values.front() * factor;
          if constexpr (kPerByte == 2) {
            *out++ = values.back() * factor;
          }
        }
      }
    }
  });
  return products;
}

/// Of packed rows alone.
Tensor unpack_without_kernel(const PackedMatrix& matrix, int64_t first, int64_t count) {
  const Packing& packing = matrix.packing;
  const Tensor codes = matrix.codes.narrow(0, first, count);
  const Tensor rows = at::arange(first, first + count, codes.options().dtype(at::kLong));
  const Tensor scales = matrix.scales.index_select(0, at::div(rows, packing.block_rows, "floor"));
  const at::ScalarType dtype = matrix.plain_rows.scalar_type();
  if (codes.is_cuda()) {
    const Tensor each =
        scales.repeat_interleave(packing.block_columns, 1).narrow(1, 0, packing.columns);
    return round_weights(dequantise(codes, packing.encoding, each), dtype);
  }
  const auto multiply =
      packing.encoding == Encoding::kFp8 ? multiply_on_cpu<1> : multiply_on_cpu<2>;
  const Tensor products = multiply(packing, codes, scales.to(at::kFloat));
  return round_weights(rounded_like(products, packing.encoding, packing.scale_dtype), dtype);
}

}  // namespace

Tensor dequantise(const Tensor& codes, Encoding encoding, const Tensor& scales) {
  const Tensor values = decode(codes.view(at::kByte), encoding).narrow(1, 0, scales.size(1));
  return rounded_like(values * scales.to(at::kFloat), encoding, scales.scalar_type());
}

Tensor pack_levels(const Tensor& levels) {
  const Tensors pairs = (levels + 8).to(at::kByte).unflatten(1, {-1, 2}).unbind(2);
  return (pairs[0] + pairs[1] * 16).contiguous();
}

std::vector<int64_t> Packing::shape_of_codes() const {
  return {rows, encoding == Encoding::kFp8 ? round_up(columns, kFp8Block) : columns / 2};
}

std::vector<int64_t> Packing::shape_of_scales() const {
  return {ceil_div(rows, block_rows),
          round_up(ceil_div(columns, block_columns), encoding == Encoding::kFp8 ? 4 : 1)};
}

int64_t Packing::bytes(int64_t all_rows, int64_t value_bytes) const {
  return c10::multiply_integers(shape_of_codes()) +
         c10::multiply_integers(shape_of_scales()) *
             static_cast<int64_t>(at::elementSize(scale_dtype)) +
         (all_rows - rows) * columns * value_bytes;
}

PackedMatrix::PackedMatrix(const Packing& its_packing, int64_t all_rows, at::TensorOptions options)
    : packing(its_packing),
      codes(at::zeros(packing.shape_of_codes(), options.dtype(at::kByte))),
      scales(at::zeros(packing.shape_of_scales(), options.dtype(packing.scale_dtype))),
      plain_rows(at::zeros({all_rows - packing.rows, packing.columns}, options)) {}

void PackedMatrix::quantise(const Tensor& matrix) {
  const int64_t step = rows_to_round_at_once(packing.columns);
  for (int64_t first = 0; first < packing.rows; first += step) {
    const Tensor piece = matrix.slice(0, first, first + step).to(codes.device());
    const auto write = [&](const Tensor& own_codes, const Tensor& own_scales) {
      codes.narrow(0, first, piece.size(0)).copy_(own_codes.narrow(0, 0, piece.size(0)));
      scales.narrow(0, first / packing.block_rows, own_scales.size(0))
          .narrow(1, 0, own_scales.size(1))
          .copy_(own_scales);
    };
    if (packing.encoding == Encoding::kInt4) {
      const Int4Matrix rounded(piece, packing.block_columns);
      write(pack_levels(rounded.levels), rounded.scales);
    } else {
      const Fp8Matrix rounded(piece);
      write(rounded.codes.view(at::kByte), rounded.scales);
    }
  }
  inspect_scales();
}

void PackedMatrix::inspect_scales() {
  if (packing.encoding == Encoding::kFp8) {
    const Tensor used = scales.narrow(1, 0, ceil_div(packing.columns, packing.block_columns)).cpu();
    has_short_scales = used.equal(used.clamp(0x1p-100, 0x1p7).to(at::kBFloat16).to(at::kFloat));
  }
}

Tensor PackedMatrix::unpack(int64_t first, int64_t count) const {
  if constexpr (kCudaBuilt) {
    if (count == rows() && use_kernel("unpacking", plain_rows, /*shape_fits=*/true, "")) {
      Tensor all = at::empty({count, packing.columns}, plain_rows.options());
      if (count > packing.rows) {
        all.slice(0, packing.rows).copy_(plain_rows);
      }
      cuda::unpack(*this, all);
      return all;
    }
  }
  const int64_t packed = std::clamp<int64_t>(packing.rows - first, 0, count);
  const Tensor values = unpack_without_kernel(*this, std::min(first, packing.rows), packed);
  return packed == count ? values
                         : at::cat({values, plain_rows.narrow(0, first + packed - packing.rows,
                                                              count - packed)});
}

Tensor project(const Tensor& x, const PackedMatrix& weight, const Tensor& residual,
               Numerics numerics) {
  if constexpr (kCudaBuilt) {
    if (cuda::reads_codes(x, weight, numerics)) {
      return cuda::project(x, weight, residual);
    }
  }
  if (x.is_cuda() || !BatchInvariantCpuGemms::are_on()) {
    return project(x, weight.unpack(), residual, numerics);
  }
  // The sampler's GEMMs give the same bits in any pieces, so they take those that stay in the
  // cache.
  const int64_t step = round_up(ceil_div(kCachedValues, weight.packing.columns), 64);
  Tensors pieces;
  for (int64_t first = 0; first < weight.rows(); first += step) {
    const int64_t count = std::min(step, weight.rows() - first);
    pieces.push_back(project(
        x, weight.unpack(first, count),
        residual.defined() ? residual.narrow(1, first, count).contiguous() : residual, numerics));
  }
  return at::cat(pieces, 1);
}

}  // namespace inphase::ops
