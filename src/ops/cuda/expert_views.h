#pragma once

#include "kernels/experts.h"
#include "ops/cuda/views.h"
#include "ops/experts.h"

// Copies as the experts' kernels take them.
namespace inphase::ops::cuda {

/// `rows` and `inputs` are the shape of all experts' stacked matrices.
inline kernels::ExpertLayer layer_of(const TokenCopies& copies, int64_t rows, int64_t inputs) {
  return {.starts = pointer<int32_t>(copies.starts),
          .first_blocks = pointer<int32_t>(copies.first_blocks),
          .experts = narrow_int(copies.experts()),
          .copies = narrow_int(copies.count()),
          .inputs = narrow_int(inputs),
          .outputs = narrow_int(rows / copies.experts())};
}

inline kernels::ExpertLayer layer_of(const TokenCopies& copies, const Tensor& weight) {
  return layer_of(copies, weight.size(0), weight.size(1));
}

inline kernels::CopyRows rows_of(const TokenCopies& copies, const CopyRows& x) {
  return {input(x.rows), x.by_token ? pointer<int32_t>(copies.sources) : nullptr};
}

}  // namespace inphase::ops::cuda
