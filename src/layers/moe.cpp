#include "layers/moe.h"

#include "ops/cpu/ops.h"

namespace inphase {

Moe::Moe(const LayerContext& context, const std::string& name, int64_t layer,
         const MoeOptions& options)
    : options_(context.parameters.options()),
      hidden_width_(context.hidden_width),
      experts_per_token_(options.router.per_token),
      router_(context, name, layer, options.router),
      experts_(context, name + ".experts",
               {options.router.experts, options.width, options.glu, options.expert_biases,
                options.stored_transposed}) {
  if (options.shared_width > 0) {
    shared_.emplace(context, name + (options.gated_shared ? ".shared_expert" : ".shared_experts"),
                    options.shared_width, /*bias=*/false, options.glu);
    costs_ = shared_->costs();
  }
  if (options.gated_shared) {
    shared_gate_ =
        Linear::into_branch(context, {{name + ".shared_expert_gate", 1, Split::summed_copy()}},
                            {.width_multiple = 8, .sensitive = true});
  }

  const int64_t copies = options.router.per_token;
  const int64_t tp = context.mesh.tp.size();
  const int64_t ep = context.mesh.ep.size();
  const auto row_bytes = hidden_width_ * static_cast<int64_t>(at::elementSize(context.dtype()));
  costs_.kept_values += copies * (3 * options.width + (ep > 1 ? hidden_width_ : 0)) / tp;
  costs_.kept_bytes += 8 * options.router.experts;
  costs_.expert_bytes = copies * (2 * row_bytes + 8) * (ep - 1) / ep / tp;
}

Tensor Moe::shared_factors(const Tensor& x) const {
  if (!shared_gate_) {
    return {};
  }
  const Tensor logits = widen(shared_gate_->forward(x).select(1, 0)).contiguous();
  return ops::cpu::takes(logits) ? ops::cpu::sigmoid(logits) : logits.sigmoid();
}

Tensor Moe::forward(BranchEnds& ends, const ops::Batch& batch, const Cache* /*cache*/) const {
  const Tensor& x = ends.normed();
  const Tensor& residual = ends.residual();
  if (batch.is_decode_step() && experts_.is_skinny(x)) {
    return experts_.forward_skinny(x, router_.forward(x, batch), residual, ends.next_norm(), [&] {
      return shared_
                 ? shared_->step_with_gate(x, shared_gate_ ? shared_gate_->forward(x) : Tensor())
                 : std::pair<Tensor, Tensor>();
    });
  }
  const Tensor addend = shared_ ? shared_->scaled(x, shared_factors(x), residual) : residual;
  return experts_.forward(x, router_.forward(x, batch), addend);
}

void Moe::serve_other_ranks() const {
  const Routes none = {at::empty({0, experts_per_token_}, options_.dtype(at::kLong)),
                       at::empty({0, experts_per_token_}, options_.dtype(at::kFloat))};
  experts_.forward(at::empty({0, hidden_width_}, options_), none, {});
}

}  // namespace inphase
