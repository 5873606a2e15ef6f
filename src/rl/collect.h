#pragma once

#include "sample/sampler.h"

namespace inphase {

/// As `Sampler::generate`, but on another thread. The watcher and `meanwhile` are called on this
/// one, so however long they take, the device is kept busy.
std::vector<Reply> generate_overlapped(Sampler& sampler, const std::vector<Prompt>& prompts,
                                       const SamplingOptions& options, const Watcher& watcher,
                                       const std::function<void()>& meanwhile);

}  // namespace inphase
