#pragma once

#include "core/types.h"

namespace inphase::ops {

/// Within each tensor, which is contiguous and consists of `count` blocks, copies block `from[i]`
/// to block `to[i]`. All are read before any is written.
void copy_blocks(const Tensors& tensors, int64_t count, const std::vector<int64_t>& from,
                 const std::vector<int64_t>& to);

namespace cuda {
/// One kernel for all tensors. No block that is written may also be read.
void copy_blocks(const Tensors& tensors, int64_t count, const Tensor& from, const Tensor& to);
}  // namespace cuda

}  // namespace inphase::ops
