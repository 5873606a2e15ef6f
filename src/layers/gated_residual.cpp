#include "layers/gated_residual.h"

#include "ops/streams.h"

namespace inphase {
namespace {

// Each rank of TP works on the rows of the stream that it holds: all of them, unless SP splits
// them.
Split on_the_stream(const LayerContext& context) {
  return {.summed = context.mesh.layout.sp};
}

Linear declare_down(const LayerContext& context, const std::string& name,
                    const GatedResidualOptions& options, bool writes) {
  const int64_t streams = options.norm.groups;
  std::vector<Linear::Output> outputs = {
      {name + ".input_mix_weight_down", options.rank, on_the_stream(context)}};
  if (writes) {
    outputs.push_back({name + ".block_inject_weight", streams, on_the_stream(context)});
  }
  return {
      context, streams * context.hidden_width, outputs, {.width_multiple = 8, .sensitive = true}};
}

}  // namespace

StreamMixer::StreamMixer(const LayerContext& context, const std::string& name,
                         const GatedResidualOptions& options, bool writes)
    : streams_(options.norm.groups),
      reduced_parts_{options.rank, writes ? streams_ : 0},
      norm_(context, name + ".hc_norm", options.norm),
      down_(declare_down(context, name, options, writes)),
      up_(context, options.rank,
          {{name + ".input_mix_weight_up", streams_ * context.hidden_width,
            on_the_stream(context)}},
          {.sensitive = true}) {
  reduced_parts_.push_back(down_.output_width() - c10::sum_integers(reduced_parts_));
}

StreamMixer::Result StreamMixer::forward(const Tensor& hidden) const {
  const auto [normed, residual] = norm_.forward(hidden);
  const Tensors reduced = down_.forward(normed).split_with_sizes(reduced_parts_, 1);
  const Tensor read_logits = up_.forward(at::silu(reduced[0] / streams_));
  return {ops::mix_streams(normed, read_logits, streams_), residual, reduced[1]};
}

Tensor GatedResidual::forward(const Tensor& hidden, const ops::Batch& batch, const Cache* cache,
                              const RunBranch& branch) const {
  const auto [mixed, residual, write_logits] =
      mixer_.forward(ngrams_ ? ngrams_->forward(hidden, batch, cache) : hidden);
  const Tensor sum = ops::add_to_streams(residual, branch(mixed), write_logits);
  return collapse_ ? collapse_->forward(sum).mixed : sum;
}

void GatedResidual::add_costs(BranchCosts& costs) const {
  if (ngrams_) {
    ngrams_->add_costs(costs);
  }
}

}  // namespace inphase
