// The delta rule is linear in its state, so a rank's rows turn S into S M + B. Each rank finds its
// own M and B, all share them, and each folds those of the ranks before it into its entry state.

#include "layers/state_relay.h"

#include "parallel/collectives.h"

namespace inphase {
namespace {

/// The conv's inputs just before this rank's rows. The first rank gets rows that it never reads.
Tensor pass_halo(const RankGroup& cp, const Tensor& projected, const ops::DeltaNetShape& shape) {
  const int64_t reach = shape.conv_width - 1;
  Tensor last_rows =
      projected.narrow(0, projected.size(0) - reach, reach).narrow(1, 0, shape.conv_columns());
  if (reach == 0) {
    return last_rows;
  }
  return gather_rows(cp, last_rows).narrow(0, std::max<int64_t>(cp.rank() - 1, 0) * reach, reach);
}

/// [heads, key width + value width, key width]: M stacked on B. Both are zero if no sequence
/// continues on the next rank. M is also zero if that sequence began on this rank.
Tensor summarize(const ops::DeltaRuleInputs& all, const ops::Batch& batch,
                 ops::DeltaRuleOptions options) {
  const int64_t heads = all.v.size(1);
  const int64_t key_width = all.k.size(2);
  const auto floats = all.g.options();
  Tensor kept = at::zeros({heads, key_width, key_width}, floats);
  Tensor added = at::zeros({heads, all.v.size(2), key_width}, floats);
  if (batch.shard->goes_on) {
    const ops::Segments& last = batch.shard->last_segment;
    const auto own = [&](const Tensor& x) { return x.slice(0, x.size(0) - last.rows()); };
    ops::DeltaRuleInputs inputs = {own(all.q), own(all.k), own(all.v), own(all.g), own(all.beta)};
    options.final_state = true;
    added = ops::gated_delta_rule(inputs, last, options).state[0];
    if (batch.shard->has_past && batch.segments.count() == 1) {
      inputs.v = at::zeros({last.rows(), heads, key_width}, all.v.options());
      inputs.state = at::eye(key_width, floats).repeat({1, heads, 1, 1});
      kept = ops::gated_delta_rule(inputs, last, options).state[0];
    }
  }
  return at::cat({kept, added}, 1);
}

Tensor entry_state(const RankGroup& cp, const Tensor& summary) {
  const int64_t key_width = summary.size(2);
  const Tensors summaries = gather_rows(cp, summary.unsqueeze(0)).unbind(0);
  // The first rank's state must depend on the all-gather too, or its backward pass would skip the
  // collective.
  Tensor state = summaries.front().slice(1, key_width) * 0;
  for (int64_t rank = 0; rank < cp.rank(); ++rank) {
    const Tensor& earlier = summaries[rank];
    state = at::baddbmm(earlier.slice(1, key_width), state, earlier.slice(1, 0, key_width));
  }
  return state;
}

}  // namespace

Tensor delta_net_of_shard(const RankGroup& cp, const Tensor& projected,
                          const ops::DeltaNetWeights& weights, const ops::DeltaNetShape& shape,
                          const ops::Batch& batch) {
  const Tensor halo = pass_halo(cp, projected, shape);
  ops::DeltaRuleInputs inputs = ops::delta_net_inputs(projected, halo, weights, shape, batch);
  const ops::DeltaRuleOptions options = {.scale = shape.query_scale()};
  const Tensor state = entry_state(cp, summarize(inputs, batch, options));
  const int64_t fresh_segments = batch.segments.count() - 1;
  inputs.state = at::constant_pad_nd(state.unsqueeze(0), {0, 0, 0, 0, 0, 0, 0, fresh_segments});
  const Tensor mixed = ops::gated_delta_rule(inputs, batch.segments, options).output;
  return ops::delta_net_output(mixed, projected, weights, shape);
}

}  // namespace inphase
