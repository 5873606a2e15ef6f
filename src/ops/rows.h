#pragma once

#include "core/types.h"

// Gathering and scattering rows. Where indices repeat, ATen's `index_add_` on a GPU adds in any
// order, and rounds each time; these add in float32 and give the same bits on every run.
namespace inphase::ops {

/// Row numbers, which may repeat. A negative one stands for no row.
class RowMap {
 public:
  RowMap() = default;
  explicit RowMap(Tensor indices) : indices_(std::move(indices)) {}

  bool defined() const { return indices_.defined(); }
  const Tensor& indices() const { return indices_; }

  struct Sorted {
    Tensor indices;  // int32
    Tensor places;   // int64: where each stood
  };

  /// Sorts once for all copies of this map, and so for all layers of a model.
  const Sorted& sorted() const;

 private:
  Tensor indices_;
  std::shared_ptr<Sorted> sorted_ = std::make_shared<Sorted>();
};

/// Adds row i of `rows` to the row of `sums` that `map` names at i, in place.
void add_rows(const Tensor& sums, const RowMap& map, const Tensor& rows);

/// The same, into `count` new rows of zeros.
Tensor sum_rows(const Tensor& rows, const RowMap& map, int64_t count);

/// The rows `indices` of x, differentiably.
Tensor take_rows(const Tensor& x, const Tensor& indices);

namespace cuda {
void add_rows(const Tensor& sums, const RowMap& map, const Tensor& rows);
}  // namespace cuda

}  // namespace inphase::ops
