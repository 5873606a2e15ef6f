#pragma once

#include "core/types.h"

// Gathering and scattering rows. Where indices repeat, ATen's `index_add_` on a GPU adds in any
// order, and rounds each time; these add in float32 and give the same bits on every run.
namespace inphase::ops {

/// Adds row i of `rows` to row `indices[i]` of `sums`, in place.
void add_rows(const Tensor& sums, const Tensor& indices, const Tensor& rows);

/// The same, into `count` new rows of zeros.
Tensor sum_rows(const Tensor& rows, const Tensor& indices, int64_t count);

/// The rows `indices` of x, differentiably.
Tensor take_rows(const Tensor& x, const Tensor& indices);

namespace cuda {
void add_rows(const Tensor& sums, const Tensor& indices, const Tensor& rows);
}  // namespace cuda

}  // namespace inphase::ops
