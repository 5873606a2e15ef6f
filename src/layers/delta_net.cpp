#include "layers/delta_net.h"

#include "kernels/delta_recent.h"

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

}  // namespace

DeltaNet::DeltaNet(const LayerContext& context, const std::string& name,
                   const ops::DeltaNetShape& shape)
    : shape_(shape),
      input_(context, context.hidden_width,
             {{name + ".in_proj_qkv", shape.conv_columns()},
              {name + ".in_proj_z", shape.value_columns()},
              {name + ".in_proj_b", shape.value_heads},
              {name + ".in_proj_a", shape.value_heads}},
             {.width_multiple = kProjectionMultiple}),
      output_(context, shape.value_columns(), {{name + ".out_proj", context.hidden_width}}, {}),
      conv_(&context.parameters.add(name + ".conv1d.weight",
                                    {shape.conv_columns(), 1, shape.conv_width}, Init::kFanIn)),
      a_log_(&context.parameters.add(name + ".A_log", {shape.value_heads}, Init::kLogDecayRate)),
      dt_bias_(
          &context.parameters.add(name + ".dt_bias", {shape.value_heads}, Init::kTimeStepBias)),
      norm_(&add_norm_weight(context.parameters, name + ".norm", shape.value_width, {})),
      windows_(context.cache.add_per_slot({{shape.conv_width, shape.conv_columns()},
                                           context.parameters.options().dtype().toScalarType()})),
      states_(context.cache.add_per_slot(
          {{shape.value_heads, shape.value_width, shape.key_width}, at::kFloat})),
      recent_(
          context.cache.add_per_slot({{shape.value_heads, recent_floats(context)}, at::kFloat})) {
  context.cache.conv_width = shape.conv_width;
}

Tensor DeltaNet::forward(const Tensor& x, const Tensor& residual, const ops::Batch& batch,
                         const Cache* cache) const {
  const ops::DeltaNetWeights weights = {conv_->tracked(), a_log_->tracked(), dt_bias_->tracked(),
                                        norm_->tracked()};
  ops::DeltaNetCache stored;
  if (cache != nullptr) {
    stored = {cache->per_slot(windows_), cache->per_slot(states_), cache->per_slot(recent_)};
  }
  const Tensor mixed = ops::delta_net(input_.forward(x), weights, shape_, batch, stored);
  return output_.forward(mixed, residual);
}

}  // namespace inphase
