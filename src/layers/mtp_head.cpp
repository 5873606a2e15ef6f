#include "layers/mtp_head.h"

namespace inphase {

MtpHead::MtpHead(const LayerContext& context, ops::NormOptions norm,
                 const LayerBuilder& build_layer)
    : embedding_norm_(context, "mtp.pre_fc_norm_embedding", norm),
      hidden_norm_(context, "mtp.pre_fc_norm_hidden", norm),
      final_norm_(context, "mtp.norm", norm),
      merge_(context, 2 * context.hidden_width, {{"mtp.fc", context.hidden_width}}, {}),
      unit_(context.parameters.close_unit()),
      blocks_(build_layer("mtp.layers.0")),
      latest_(context.cache.add_per_slot({{context.hidden_width}, context.dtype()})),
      unread_(context.cache.add_per_token({{context.hidden_width}, context.dtype()})) {
  for (const Block& block : blocks_) {
    unit_.insert(unit_.end(), block.unit().begin(), block.unit().end());
  }
}

Tensor MtpHead::forward(const Tensor& hidden, const Tensor& next_embeddings, ops::Batch batch,
                        const Cache* cache) const {
  batch.routing = {};  // replay and balance concern the trunk's layers
  const Tensor x = merge_.forward(at::cat(
      {embedding_norm_.forward(next_embeddings).normed, hidden_norm_.forward(hidden).normed}, 1));
  return final_norm_.forward(run_blocks(blocks_, x, batch, cache)).normed;
}

}  // namespace inphase
