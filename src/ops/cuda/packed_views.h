#pragma once

#include "kernels/packed.h"
#include "ops/cuda/views.h"
#include "ops/packed.h"

// Packed matrices as the kernels take them.
namespace inphase::ops::cuda {

inline kernels::Rows<const uint8_t> byte_rows(const Tensor& matrix) {
  return {static_cast<const uint8_t*>(matrix.const_data_ptr()),
          matrix.stride(0) * matrix.element_size()};
}

/// For a kernel that reads 16 bytes at a time.
inline kernels::Rows<const uint8_t> bytes_of(const Tensor& matrix) {
  TORCH_CHECK(has_aligned_rows(matrix), "a kernel was given unaligned rows");
  return byte_rows(matrix);
}

inline kernels::PackedWeight weight_of(const PackedMatrix& matrix) {
  const Packing& packing = matrix.packing;
  TORCH_CHECK(
      packing.scale_dtype == (packing.encoding == Encoding::kFp8 ? at::kFloat : at::kBFloat16),
      "a kernel was given scales of another dtype");
  return {packing.encoding,
          byte_rows(matrix.codes),
          byte_rows(matrix.scales),
          narrow_int(packing.columns),
          narrow_int(packing.block_rows),
          narrow_int(packing.block_columns),
          matrix.has_short_scales};
}

}  // namespace inphase::ops::cuda
