#pragma once

namespace inphase::ops {

enum class Numerics {
  kFast,

  /// A token's forward arithmetic has one fixed order, whatever the batch and the phase, so the
  /// sampler and the trainer agree bit for bit. Backward passes repeat from run to run. On a GPU,
  /// segments that continue a sequence must start at a multiple of kernels::kChunkRows.
  kExact,
};

}  // namespace inphase::ops
