#pragma once

#include "layers/lora.h"

namespace inphase {

/// A block-diagonal linear layer: one matrix for each group of input columns, stacked by rows. TP
/// shards the groups. MXFP8 is the only quantisation that applies to it.
class GroupedLinear {
 public:
  struct Shape {
    int64_t groups;
    int64_t rows;  // of each group's matrix
    int64_t columns;
    bool takes_adapter;
  };

  /// Selects some rows of each matrix, and optionally multiplies by their transpose.
  struct Part {
    Range rows;
    bool transposed = false;
    bool as_one = false;  // all rows of all groups, as a single group
  };

  GroupedLinear(const LayerContext& context, const std::string& name, Shape shape);

  /// From [rows, groups, in] to a dense [rows, groups, out].
  Tensor forward(const Tensor& x, Part part) const;
  Tensor forward(const Tensor& x) const { return forward(x, {{0, rows_}}); }

  /// For one input [rows, in] that all groups share.
  Tensor forward_shared(const Tensor& x) const {
    return forward(x.unsqueeze(1), {.as_one = true}).view({x.size(0), -1, rows_});
  }

  /// Describes how the GEMM is computed, for display to the user.
  std::string method() const;

 private:
  /// [groups, out, in], as a view.
  Tensor select(const Tensor& weight, Part part) const;
  Tensor product(const Tensor& x, Part part) const;
  void accumulate_grad(const Tensor& x, const Tensor& d_out, Part part) const;

  int64_t rows_;
  ops::Quantisation quantisation_;
  Parameter* weight_;
  std::optional<Lora> lora_;
};

}  // namespace inphase
