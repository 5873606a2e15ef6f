#pragma once

#include "kernels/types.h"

namespace inphase::kernels {

/// Copies from pinned memory. Both addresses are multiples of 16. As after cudaMemcpyAsync, no
/// later kernel starts before the copy is done.
void upload(const void* host, void* device, int64_t bytes, cudaStream_t stream);

}  // namespace inphase::kernels
