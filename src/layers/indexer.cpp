#include "layers/indexer.h"

#include <cmath>

namespace inphase {

Indexer::Indexer(const LayerContext& context, const Names& names, int64_t latent_width,
                 IndexerShape shape)
    : shape_(shape),
      tp_(context.mesh.tp.named("tp_indexer")),
      loss_coef_(context.tuning.indexer_loss_coef),
      queries_(context, latent_width,
               {{names.queries, shape.heads * shape.width, Split::summed_copy()}},
               linear_options(context)),
      weights_(context, context.hidden_width, {{names.weights, shape.heads, Split::summed_copy()}},
               linear_options(context)) {}

Linear::Options Indexer::linear_options(const LayerContext& context) {
  return {.sensitive = true, .fixed = context.tuning.indexer_loss_coef == 0};
}

bool Indexer::learns(const ops::Batch& batch) const {
  return loss_coef_ > 0 && at::GradMode::is_enabled() && batch.index_loss.defined();
}

ops::IndexInputs Indexer::inputs(const Tensor& x, const Tensor& latent) const {
  return {.queries = queries_.forward(latent.detach()).unflatten(1, {shape_.heads, -1}),
          .weights = widen(weights_.forward(x.detach())) / std::sqrt(shape_.heads * shape_.width)};
}

Tensor Indexer::attach_loss(const Tensor& carrier, const ops::IndexInputs& inputs,
                            const Tensor& picks, const Tensor& attention,
                            const ops::Batch& batch) const {
  const Tensor of_all_heads = attention.contiguous();
  tp_.all_reduce(of_all_heads);
  const Tensor shares = batch.row_counts / (batch.step_rows * tp_.size());
  return ops::attach_index_loss(carrier, inputs,
                                {picks, of_all_heads, shares, loss_coef_, batch.index_loss});
}

}  // namespace inphase
