#pragma once

#include <optional>

#include "checkpoint/safetensors.h"
#include "models/config.h"

namespace inphase {

/// A tensor of a model folder as its values, which a quantised file spreads over several tensors.
struct StoredWeight {
  enum class Encoding { kPlain, kFp8, kFp4, kInt4 };

  bool is_quantised() const { return encoding != Encoding::kPlain; }

  /// Refuses a tensor that does not hold numbers of the kind: whole ones, or any.
  void check_dtype(bool holds_ids) const;

  /// Seen as a matrix of `row_count` rows, which for a quantised one must be its own. FP8 and FP4
  /// become float32, and INT4 takes the dtype of its scales.
  Tensor read(Range rows, int64_t row_count) const;

  /// The product of all sizes but the last.
  int64_t matrix_rows() const { return c10::multiply_integers(shape.begin(), shape.end() - 1); }

  std::string name;
  std::vector<int64_t> shape;
  StoredTensor values;

  Encoding encoding = Encoding::kPlain;
  StoredTensor scales;
  int64_t block_rows = 1;  // that share a scale
  int64_t block_columns = 1;
};

using WeightIndex = std::map<std::string, StoredWeight>;

/// Refuses any quantisation but block FP8, with or without FP4 experts, and compressed-tensors'
/// symmetric INT4.
void check_quantisation(const ConfigFields& quantisation);

/// Puts each quantised tensor together with its scales.
WeightIndex index_weights(const TensorIndex& tensors, const ConfigFields& quantisation);

}  // namespace inphase
