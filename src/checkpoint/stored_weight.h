#pragma once

#include <optional>

#include "checkpoint/safetensors.h"
#include "models/config.h"
#include "ops/packed.h"

namespace inphase {

/// One logical weight of a model folder, which a quantised file stores as values plus scales.
struct StoredWeight {
  using Encoding = ops::Encoding;

  bool is_quantised() const { return encoding != Encoding::kPlain; }

  /// Refuses a tensor that is not integer, with `holds_ids`, or otherwise floating-point.
  void check_dtype(bool holds_ids) const;

  /// Reads and dequantises rows of the weight, viewed as a matrix of `row_count` rows (its real row
  /// count, if quantised). FP8 and FP4 become float32, and INT4 takes the dtype of its scales.
  Tensor read(Range rows, int64_t row_count) const;

  /// The scales of a quantised weight, for these of its rows.
  Tensor scales_of(const Tensor& rows) const;

  /// The product of all sizes but the last.
  int64_t matrix_rows() const { return c10::multiply_integers(shape.begin(), shape.end() - 1); }

  std::string name;
  std::vector<int64_t> shape;
  StoredTensor values;

  Encoding encoding = Encoding::kPlain;
  StoredTensor scales;
  int64_t block_rows = 1;  // the height of a block that shares one scale
  int64_t block_columns = 1;
};

using WeightIndex = std::map<std::string, StoredWeight>;

/// Refuses any quantisation but block FP8, with or without FP4 experts, MXFP4, and
/// compressed-tensors' symmetric INT4.
void check_quantisation(const ConfigFields& quantisation);

/// Puts each quantised tensor together with its scales.
WeightIndex index_weights(const TensorIndex& tensors, const ConfigFields& quantisation);

}  // namespace inphase
