#pragma once

#include "models/model.h"
#include "sample/scheduler.h"

namespace inphase {

/// Prefills all but the last of each group's tokens in chunks, then forks the cache to every
/// member. Returns the number of tokens computed.
int64_t prefill(const Model& model, Cache& cache, Scheduler& scheduler,
                const std::vector<Siblings>& groups, const SamplingOptions& options);

/// Runs the MTP head over the tokens of the sequences' latest plain steps, which skip it.
void catch_up_mtp_head(const Model& model, const Cache& cache,
                       const std::vector<Sequence*>& sequences, const SamplingOptions& options);

}  // namespace inphase
