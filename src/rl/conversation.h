#pragma once

#include "rl/hooks.h"
#include "rl/policy.h"

namespace inphase {

/// Serves the first rank's multi-turn episodes until all have ended. It is collective, and each
/// episode is pinned to one replica. Sampling runs on its own thread, so the device stays busy
/// while the caller runs episode code. If any rank stops or fails, all throw as in
/// `Mesh::together`.
///
/// Returns the prefix cache's hit rate: the fraction of prompt tokens that needed no prefill.
double converse(Policy& policy, const SamplingOptions& options, const Conversation& conversation,
                const std::function<bool()>& should_stop);

}  // namespace inphase
