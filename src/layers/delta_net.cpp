#include "layers/delta_net.h"

#include "kernels/chunk.h"
#include "kernels/delta_recent.h"
#include "layers/state_relay.h"

namespace inphase {
namespace {

// The gates add a few columns to the projection; padding keeps each row on a 128-byte boundary.
constexpr int64_t kProjectionMultiple = 64;

/// Room for what the decode kernels keep of a head's latest tokens.
int64_t recent_floats(const LayerContext& context) {
  const size_t bytes = context.numerics == ops::Numerics::kExact ? sizeof(kernels::OpenChunk)
                                                                 : sizeof(kernels::PendingWrites);
  return context.parameters.options().device().is_cuda() ? bytes / sizeof(float) : 0;
}

ops::DeltaNetShape own_shape(const LayerContext& context, ops::DeltaNetShape shape) {
  shape.key_heads = context.share_of(shape.key_heads, "Gated DeltaNet key heads");
  shape.value_heads = context.share_of(shape.value_heads, "Gated DeltaNet value heads");
  return shape;
}

/// q, k and v are each split by heads.
Split conv_split(const RankGroup& tp, const ops::DeltaNetShape& whole) {
  return Split::of_rows(tp, {whole.key_columns(), whole.key_columns(), whole.value_columns()});
}

Linear declare_input(const LayerContext& context, const std::string& name,
                     const ops::DeltaNetShape& whole) {
  const RankGroup& tp = context.mesh.tp;
  const Split heads = Split::of_rows(tp, {whole.value_heads});
  return Linear::into_branch(
      context,
      {{name + ".in_proj_qkv", whole.conv_columns(), conv_split(tp, whole)},
       {name + ".in_proj_z", whole.value_columns(), Split::of_rows(tp, {whole.value_columns()})},
       {name + ".in_proj_b", whole.value_heads, heads},
       {name + ".in_proj_a", whole.value_heads, heads}},
      {.width_multiple = kProjectionMultiple});
}

/// From rows that hold, for each key head, one run of each of these sizes: this rank's first runs,
/// then its second ones, and so on.
Split by_kind(const RankGroup& tp, int64_t key_heads, const std::vector<int64_t>& runs) {
  const int64_t own_heads = key_heads / tp.size();
  Split split;
  int64_t offset = 0;
  for (const int64_t run : runs) {
    for (int64_t head = tp.rank() * own_heads; head < (tp.rank() + 1) * own_heads; ++head) {
      split.ranges.push_back({head * c10::sum_integers(runs) + offset, run});
    }
    offset += run;
  }
  return split;
}

Linear declare_interleaved_input(const LayerContext& context, const std::string& name,
                                 const ops::DeltaNetShape& whole) {
  const RankGroup& tp = context.mesh.tp;
  const int64_t heads = whole.value_heads / whole.key_heads;
  const int64_t values = heads * whole.value_width;
  return Linear::into_branch(
      context,
      {{name + ".in_proj_qkvz", whole.first_gate_column(),
        by_kind(tp, whole.key_heads, {whole.key_width, whole.key_width, values, values})},
       {name + ".in_proj_ba", 2 * whole.value_heads, by_kind(tp, whole.key_heads, {heads, heads})}},
      {.width_multiple = kProjectionMultiple});
}

}  // namespace

DeltaNet::DeltaNet(const LayerContext& context, const std::string& name,
                   const ops::DeltaNetShape& shape, Stored stored)
    : shape_(own_shape(context, shape)),
      cp_(context.mesh.cp.named("cp_delta_net")),
      input_(stored == Stored::kByKind ? declare_input(context, name, shape)
                                       : declare_interleaved_input(context, name, shape)),
      output_(Linear::out_of_branch(context, name + ".out_proj", shape.value_columns(), false)) {
  require(cp_.size() == 1 || shape.conv_width <= ops::kLeastShardRows + 1,
          "--cp needs a conv of width ", ops::kLeastShardRows + 1, " or less");
  Parameters& parameters = context.parameters;
  const Split heads = Split::of_rows(context.mesh.tp, {shape.value_heads});
  conv_ = &parameters.add(name + ".conv1d.weight", {shape.conv_columns(), 1, shape.conv_width},
                          Init::kFanIn, conv_split(context.mesh.tp, shape));
  a_log_ = &parameters.add(name + ".A_log", {shape.value_heads}, Init::kLogDecayRate, heads);
  dt_bias_ = &parameters.add(name + ".dt_bias", {shape.value_heads}, Init::kTimeStepBias, heads);
  norm_ = &add_norm_weight(parameters, name + ".norm", shape.value_width, {}, Split::summed_copy());

  windows_ = context.cache.add_per_slot(
      {{shape_.conv_width, shape_.conv_columns()}, parameters.options().dtype().toScalarType()});
  states_ = context.cache.add_per_slot(
      {{shape_.value_heads, shape_.value_width, shape_.key_width}, at::kFloat});
  recent_ = context.cache.add_per_slot({.shape = {shape_.value_heads, recent_floats(context)},
                                        .dtype = at::kFloat,
                                        .is_scratch = true});
  context.cache.conv_width = shape.conv_width;
}

Tensor DeltaNet::forward(BranchEnds& ends, const ops::Batch& batch, const Cache* cache) const {
  const ops::DeltaNetWeights weights = {conv_->tracked(), a_log_->tracked(), dt_bias_->tracked(),
                                        norm_->tracked()};
  const Tensor projected = ends.enter(input_);
  if (batch.shard) {
    return ends.leave(output_, delta_net_of_shard(cp_, projected, weights, shape_, batch));
  }
  ops::DeltaNetCache stored;
  if (cache != nullptr) {
    stored = {cache->per_slot(windows_), cache->per_slot(states_), cache->per_slot(recent_)};
  }
  const Tensor mixed = ops::delta_net(projected, weights, shape_, batch, stored);
  return ends.leave(output_, mixed);
}

BranchCosts DeltaNet::costs() const {
  using kernels::kChunkRows;
  const int64_t state = shape_.value_heads * shape_.key_width * shape_.value_width;
  // For each chunk the kernels keep its entry state, what it writes, and three square matrices.
  const int64_t scratch =
      state / kChunkRows + shape_.value_columns() + shape_.value_heads * 3 * kChunkRows;
  const int64_t summary =
      shape_.value_heads * shape_.key_width * (shape_.key_width + shape_.value_width);
  return {.kept_values = input_.output_width() + shape_.conv_columns() + 2 * shape_.value_columns(),
          .kept_bytes = 2 * scratch,
          .halo_values = (shape_.conv_width - 1) * shape_.conv_columns(),
          .state_bytes = 4 * summary};
}

}  // namespace inphase
