#pragma once

#include "rl/hooks.h"
#include "rl/policy.h"

namespace inphase {

/// Answers the first rank's episodes until all have ended. All ranks call it, and each episode
/// stays with one replica. Sampling has a thread of its own, so the device goes on while the
/// caller's thread is with the episodes. If any rank stops or fails, all throw as in
/// `Mesh::together`.
///
/// Returns the share of the requests' tokens that needed no prefill.
double converse(Policy& policy, const SamplingOptions& options, const Conversation& conversation,
                const std::function<bool()>& should_stop);

}  // namespace inphase
