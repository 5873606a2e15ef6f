#include "ops/copy_blocks.h"

#include <algorithm>

#include "core/device.h"

namespace inphase::ops {

void copy_blocks(const Tensors& tensors, int64_t count, const std::vector<int64_t>& from,
                 const std::vector<int64_t>& to) {
  if (tensors.empty() || from.empty()) {
    return;
  }
  const Tensor sources = upload(from, tensors.front().device());
  const Tensor targets = upload(to, tensors.front().device());
  if constexpr (kCudaBuilt) {
    const auto is_aligned = [&](const Tensor& tensor) { return tensor.nbytes() / count % 16 == 0; };
    if (sources.is_cuda() && std::ranges::all_of(tensors, is_aligned) &&
        std::ranges::find_first_of(from, to) == from.end()) {
      cuda::copy_blocks(tensors, count, sources, targets);
      return;
    }
  }
  for (const Tensor& tensor : tensors) {
    const Tensor blocks = tensor.unflatten(0, {count, tensor.size(0) / count});
    blocks.index_copy_(0, targets, blocks.index_select(0, sources));
  }
}

}  // namespace inphase::ops
