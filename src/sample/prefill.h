#pragma once

#include "models/model.h"
#include "sample/scheduler.h"

namespace inphase {

/// Caches all but the last of each group's tokens, in passes of bounded size, and gives every
/// member its copy. Returns the number of tokens that were computed.
int64_t prefill(const Model& model, Cache& cache, Scheduler& scheduler,
                const std::vector<Siblings>& groups, const SamplingOptions& options);

}  // namespace inphase
