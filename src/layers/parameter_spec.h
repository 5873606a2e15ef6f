#pragma once

#include <string>

#include "parallel/split.h"

namespace inphase {

/// One tensor of a checkpoint, what this rank holds of it, and where that lies in its parameter.
struct Section {
  std::string name;
  std::vector<int64_t> shape;  // of the whole tensor
  int64_t first_row = 0;
  int64_t first_column = 0;
  Split split;

  /// In the parameter.
  Box place() const {
    const Box whole = Box::all_of(shape);
    return {{first_row, split.by_columns ? whole.rows.size : split.size(whole.rows.size)},
            {first_column, split.by_columns ? split.size(whole.columns.size) : whole.columns.size}};
  }
};

/// How a model without pretrained weights starts.
enum class Init { kNormal, kZeros, kOnes, kFanIn, kLogDecayRate, kTimeStepBias };

/// All that loading, export, checkpoints, gradient sums and the optimizer know about a parameter.
struct ParameterSpec {
  std::vector<int64_t> shape;     // on one rank of TP
  std::vector<Section> sections;  // whatever lies outside them is zero, and stays zero
  Init init = Init::kNormal;
  bool of_adapter = false;
  bool on_both_ends = false;  // the first and the last stage of a pipeline each hold it

  /// Matrices are held in the model's dtype, and replicas share out their rows. Everything else is
  /// small, stays in float32, and is updated by every replica.
  bool is_matrix() const { return shape.size() == 2; }
};

}  // namespace inphase
