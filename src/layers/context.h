#pragma once

#include "layers/cache.h"
#include "layers/lora_options.h"
#include "layers/parameter.h"
#include "layers/tuning.h"
#include "ops/numerics.h"

namespace inphase {

/// What a layer needs to declare itself.
struct LayerContext {
  Parameters& parameters;
  CacheLayout& cache;
  int64_t hidden_width;
  ops::Numerics numerics;
  const LoraOptions& lora;
  const Mesh& mesh;
  const Tuning& tuning;

  at::ScalarType dtype() const { return parameters.options().dtype().toScalarType(); }
  at::Device device() const { return parameters.options().device(); }

  /// Declares the weight of a linear layer or of experts, with the run's quantisation.
  Parameter& add_quantised(ParameterSpec spec) const;

  /// Lists a weight as a place for adapters that come by row, if the model takes those.
  std::optional<size_t> add_adapter_site(const ParameterSpec& weight) const;

  /// `count` divided by the TP size. `what` names the things counted in the error message.
  int64_t share_of(int64_t count, const char* what) const {
    require(count % mesh.tp.size() == 0, "--tp ", mesh.tp.size(), " does not divide the model's ",
            count, " ", what);
    return count / mesh.tp.size();
  }
};

}  // namespace inphase
