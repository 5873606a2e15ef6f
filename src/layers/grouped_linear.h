#pragma once

#include "layers/lora.h"

namespace inphase {

/// A weight whose rows are one matrix for each group of its input's columns. TP splits the groups.
/// Of the quantisations it takes only MXFP8.
class GroupedLinear {
 public:
  struct Shape {
    int64_t groups;
    int64_t rows;  // of each
    int64_t columns;
    bool takes_adapter;
  };

  /// Some rows of each matrix. Transposed, they take their own outputs back to their inputs.
  struct Part {
    Range rows;
    bool transposed = false;
  };

  GroupedLinear(const LayerContext& context, const std::string& name, Shape shape);

  /// From [rows, groups, in] to a dense [rows, groups, out].
  Tensor forward(const Tensor& x, Part part) const;
  Tensor forward(const Tensor& x) const { return forward(x, {{0, rows_}}); }

  /// How the GEMM is computed, for the user.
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
