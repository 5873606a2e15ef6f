#pragma once

#include <cstdint>

namespace inphase::kernels {

struct AdamWStep {
  float lr;
  float beta1;
  float beta2;
  float eps;
  float weight_decay;
  float mean_correction;    // 1 / (1 - beta1^t)
  float square_correction;  // 1 / (1 - beta2^t)
  float grad_scale;         // from clipping
  uint64_t rounding_seed;
};

}  // namespace inphase::kernels
