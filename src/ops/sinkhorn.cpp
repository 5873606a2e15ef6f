#include "ops/sinkhorn.h"

#include "ops/dispatch.h"

namespace inphase::ops {

Tensor sinkhorn(const Tensor& logits, int64_t rounds, float eps) {
  if constexpr (kCudaBuilt) {
    if (logits.is_cuda()) {
      if (cuda::sinkhorn_has_kernels(logits, rounds)) {
        return cuda::sinkhorn(logits, rounds, eps);
      }
      say_once("the Sinkhorn kernel needs 4 streams and at most 32 rounds; using slower ATen ops");
    }
  }
  const auto normalised = [&](const Tensor& x, int64_t dim) {
    return x / (x.sum(dim, /*keepdim=*/true) + eps);
  };
  Tensor matrices = normalised(logits.softmax(2) + eps, 1);
  for (int64_t round = 1; round < rounds; ++round) {
    matrices = normalised(normalised(matrices, 2), 1);
  }
  return matrices;
}

}  // namespace inphase::ops
