#pragma once

#include "core/types.h"
#include "kernels/encoding.h"
#include "ops/numerics.h"

// Frozen weights that stay quantised in memory. Only the weights are narrow: every product has the
// factors that it would have after widening them.
namespace inphase::ops {

using kernels::Encoding;

constexpr int64_t codes_per_byte(Encoding encoding) {
  return encoding == Encoding::kFp8 ? 1 : 2;
}

/// Codes times `scales`, which has one for each value. FP8 and FP4 give float32, and INT4 takes the
/// dtype of its scales.
Tensor dequantise(const Tensor& codes, Encoding encoding, const Tensor& scales);

/// Levels from -8 to 7 as INT4's codes.
Tensor pack_levels(const Tensor& levels);

/// How a matrix is packed, if its encoding is not plain.
struct Packing {
  Encoding encoding = Encoding::kPlain;
  int64_t rows = 0;        // any later ones stay in the model's dtype
  int64_t columns = 0;     // a multiple of 8, as `block_columns` is
  int64_t block_rows = 1;  // a block shares one scale
  int64_t block_columns = 1;
  at::ScalarType scale_dtype = at::kFloat;

  // FP8's are padded as the tensor cores' GEMMs need them.
  std::vector<int64_t> shape_of_codes() const;
  std::vector<int64_t> shape_of_scales() const;

  /// Of a whole matrix, whose other rows have `value_bytes` for each value.
  int64_t bytes(int64_t all_rows, int64_t value_bytes) const;
};

struct PackedMatrix {
  PackedMatrix() = default;

  /// Allocates it. `options` are those of the values.
  PackedMatrix(const Packing& its_packing, int64_t all_rows, at::TensorOptions options);

  bool defined() const { return codes.defined(); }
  int64_t rows() const { return packing.rows + plain_rows.size(0); }

  /// Rounds all of a matrix into this one, as `Int4Matrix` or `round_in_squares` does.
  void quantise(const Tensor& matrix);

  /// Call it after writing `scales` in any other way.
  void inspect_scales();

  /// The values of some rows, or of all.
  Tensor unpack(int64_t first, int64_t count) const;
  Tensor unpack() const { return unpack(0, rows()); }

  Packing packing;
  Tensor codes;  // bytes
  Tensor scales;
  Tensor plain_rows;
  bool has_short_scales = false;  // see `kernels::PackedWeight`
};

/// x * weight' + residual.
Tensor project(const Tensor& x, const PackedMatrix& weight, const Tensor& residual,
               Numerics numerics);

namespace cuda {
/// Of the packed rows.
void unpack(const PackedMatrix& matrix, const Tensor& out);

/// Whether a product with this many rows of x for each matrix can read the codes themselves.
bool streams_codes(const PackedMatrix& weight, int64_t rows, Numerics numerics);

/// The same for a dense layer, which on Hopper can take more rows.
bool reads_codes(const Tensor& x, const PackedMatrix& weight, Numerics numerics);
Tensor project(const Tensor& x, const PackedMatrix& weight, const Tensor& residual);
}  // namespace cuda

}  // namespace inphase::ops
