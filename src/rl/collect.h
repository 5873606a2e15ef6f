#pragma once

#include "sample/sampler.h"

namespace inphase {

/// Runs `Sampler::generate` on another thread. The watcher and `meanwhile` run on the calling
/// thread, so slow callbacks do not stall the device.
std::vector<Reply> generate_overlapped(Sampler& sampler, const std::vector<Prompt>& prompts,
                                       const SamplingOptions& options, const Watcher& watcher,
                                       const std::function<void()>& meanwhile);

}  // namespace inphase
