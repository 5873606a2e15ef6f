#pragma once

#include "layers/vision_tower.h"
#include "models/config.h"

namespace inphase {

/// Whether the config describes a vision tower that we run.
bool describes_vision_tower(const ModelConfig& config);

/// Refuses a model without such a tower, and settings that are not Qwen3.5's.
VisionOptions read_vision(const ModelConfig& config);

}  // namespace inphase
