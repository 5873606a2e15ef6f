#include "ops/cuda/causal_attention.h"

namespace inphase::ops::cuda {

CausalAttention::CausalAttention(Tensor q, Tensor k, Tensor v, Segments queries, Segments keys)
    : q_(std::move(q)),
      k_(std::move(k)),
      v_(std::move(v)),
      queries_(std::move(queries)),
      keys_(std::move(keys)) {
  std::tie(output_, log_sums_, dropout_state_, std::ignore, std::ignore) =
      at::_flash_attention_forward(q_, k_, v_, queries_.device_boundaries, keys_.device_boundaries,
                                   queries_.max_length, keys_.max_length, /*dropout_p=*/0.0,
                                   /*is_causal=*/true, /*return_debug_mask=*/false);
}

CausalAttention::Gradients CausalAttention::backward(const Tensor& d_output) const {
  Gradients grads;
  std::tie(grads.q, grads.k, grads.v) = at::_flash_attention_backward(
      d_output, q_, k_, v_, output_, log_sums_, queries_.device_boundaries, keys_.device_boundaries,
      queries_.max_length, keys_.max_length, /*dropout_p=*/0.0, /*is_causal=*/true, dropout_state_,
      dropout_state_);
  return grads;
}

}  // namespace inphase::ops::cuda
