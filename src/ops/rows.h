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
    Tensor places;   // int64: their positions before sorting
  };

  /// The result is cached and shared by all copies of this map, so a model's layers sort only once.
  const Sorted& sorted() const;

 private:
  Tensor indices_;
  std::shared_ptr<Sorted> sorted_ = std::make_shared<Sorted>();
};

/// A deterministic `index_add_`: sums[map[i]] += rows[i].
void add_rows(const Tensor& sums, const RowMap& map, const Tensor& rows);

/// `add_rows` into `count` new rows of zeros.
Tensor sum_rows(const Tensor& rows, const RowMap& map, int64_t count);

/// The rows `indices` of x, differentiably.
Tensor take_rows(const Tensor& x, const Tensor& indices);

/// table[targets[i]] = rows[i], but for negative targets. On a GPU, with rows of a multiple of 16
/// bytes, nothing is read on the host.
void write_rows(const Tensor& table, const Tensor& targets, const Tensor& rows);

/// table[sources], for int32 sources.
Tensor read_rows(const Tensor& table, const Tensor& sources);

namespace cuda {
Tensor read_rows(const Tensor& table, const Tensor& sources);
void write_rows(const Tensor& table, const Tensor& targets, const Tensor& rows);
void add_rows(const Tensor& sums, const RowMap& map, const Tensor& rows);
}  // namespace cuda

}  // namespace inphase::ops
