#include "ops/sinkhorn.h"

#include "core/autograd.h"
#include "kernels/sinkhorn.h"
#include "ops/cuda/views.h"

namespace inphase::ops::cuda {

bool sinkhorn_has_kernels(const Tensor& logits, int64_t rounds) {
  return logits.scalar_type() == at::kFloat && logits.size(1) == kernels::kSinkhornSide &&
         rounds <= kernels::kMostSinkhornRounds;
}

Tensor sinkhorn(const Tensor& logits, int64_t rounds, float eps) {
  const auto describe = [dense = logits.detach().contiguous(), rounds, eps] {
    return kernels::Sinkhorn{pointer(dense), dense.size(0), narrow_int(rounds), eps};
  };
  Tensor matrices = empty(logits, logits.sizes());
  kernels::sinkhorn_forward(describe(), pointer(matrices), stream());
  if (needs_backward({logits})) {
    record_backward("Sinkhorn", {logits}, {matrices}, [describe](const Tensors& grads) {
      const Tensor d_matrices = grads[0].contiguous();
      const Tensor d_logits = at::empty_like(d_matrices);
      kernels::sinkhorn_backward(describe(), pointer(d_matrices), pointer(d_logits), stream());
      return Tensors{d_logits};
    });
  }
  return matrices;
}

}  // namespace inphase::ops::cuda
