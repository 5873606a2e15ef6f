#pragma once

#include "layers/cache.h"
#include "layers/lora_options.h"
#include "layers/parameter.h"
#include "ops/numerics.h"

namespace inphase {

/// What a layer needs to declare itself.
struct LayerContext {
  Parameters& parameters;
  CacheLayout& cache;
  int64_t hidden_width;
  ops::Numerics numerics;
  const LoraOptions& lora;
};

}  // namespace inphase
