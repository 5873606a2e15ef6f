#pragma once

#include <string>

#include "ops/quantised.h"
#include "parallel/split.h"

namespace inphase {

/// One checkpoint tensor within a fused parameter: its shape, its TP sharding and its offset.
struct Section {
  std::string name;
  std::vector<int64_t> shape;  // of the whole tensor
  int64_t first_row = 0;
  int64_t first_column = 0;
  Split split;

  /// If not 0, the rows are this many stacked matrices, which a file may also store as 3-D.
  int64_t stacked = 0;

  /// Files hold those matrices as [stacked, columns, rows], unless they are quantised.
  bool stored_transposed = false;

  /// Experts' biases are 2-D, but are no matrix to an optimizer.
  bool holds_biases() const { return name.ends_with("bias"); }

  /// The 3-D shape of stacked matrices, as the engine has them or transposed.
  std::vector<int64_t> stacked_shape(bool transposed) const {
    const int64_t rows = shape[0] / stacked;
    return {stacked, transposed ? shape[1] : rows, transposed ? rows : shape[1]};
  }

  /// Where this rank's shard lies in the parameter.
  Box place() const {
    const Box whole = Box::all_of(shape);
    return {{first_row, split.by_columns ? whole.rows.size : split.size(whole.rows.size)},
            {first_column, split.by_columns ? split.size(whole.columns.size) : whole.columns.size}};
  }

  /// Cuts some rows of the whole tensor into parts to work on one by one, since a layer's experts
  /// can take tens of gigabytes in float32. The cuts are the same in every layout.
  std::vector<Box> slabs_of(Range rows) const {
    constexpr int64_t kMostSlabs = 16;
    const int64_t step =
        stacked > 0 ? shape[0] / stacked * ceil_div(stacked, kMostSlabs) : shape[0];
    std::vector<Box> slabs;
    for (int64_t first = rows.begin / step * step; first < rows.end(); first += step) {
      slabs.push_back({rows.meet({first, step}), Box::all_of(shape).columns});
    }
    return slabs;
  }
  std::vector<Box> slabs() const { return slabs_of({0, shape[0]}); }
};

/// How a model without pretrained weights starts.
enum class Init { kNormal, kZeros, kOnes, kFanIn, kLogDecayRate, kTimeStepBias, kExpertIds };

/// All that loading, export, checkpoints, gradient sums and the optimizer know about a parameter.
struct ParameterSpec {
  /// A parameter with just this section.
  static ParameterSpec of(const Section& section, Init init) {
    return {.shape = section.place().shape_in(section.shape), .sections = {section}, .init = init};
  }

  std::vector<int64_t> shape;     // on one rank of TP
  std::vector<Section> sections;  // whatever lies outside them is zero, and stays zero
  Init init = Init::kNormal;
  bool of_adapter = false;
  bool on_both_ends = false;   // both the first and the last pipeline stage hold it
  bool of_experts = false;     // its rows are sharded by EP
  bool of_vocabulary = false;  // an embedding or the LM head
  bool scores = false;         // a reward model's head, which is trained and saved under LoRA too
  bool fixed = false;          // no gradient ever changes it
  bool steers_router = false;  // a selection bias or a table of experts; both are fixed
  bool stays_float = false;    // kept in float32 and not sharded over replicas, even if 2-D
  bool replicated = false;     // not sharded over replicas, even if it is a matrix
  bool frozen = false;         // like `fixed`, but it keeps no master weights
  int64_t id_limit = 0;        // if not 0, it holds integer ids below this
  ops::Quantisation quantisation;
  bool may_be_packed = false;  // its layer reads it only as a `QuantisedWeight`
  ops::Packing packing;

  /// Matrices use the model's dtype, and their rows are sharded over the replicas. Everything else
  /// is small, stays in float32, and is updated by every replica.
  bool is_matrix() const { return shape.size() == 2 && !stays_float; }

  /// Whether the FP8 GEMMs take this shape. No block of scales may span two experts.
  bool fits_fp8_cores() const {
    const int64_t rows = of_experts ? sections[0].shape[0] / sections[0].stacked : shape[0];
    const int64_t multiple = of_experts ? 128 : 8;
    return rows % multiple == 0 && shape[1] % multiple == 0;
  }
};

}  // namespace inphase
