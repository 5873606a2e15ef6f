#pragma once

#include "sample/batcher.h"

namespace inphase::bindings {

inline std::map<std::string, int64_t> by_name(const SamplerStats& stats) {
  return {{"prefill_tokens", stats.prefill_tokens},
          {"decode_steps", stats.decode_steps},
          {"speculative_steps", stats.speculative_steps},
          {"preemptions", stats.preemptions},
          {"cache_bytes", stats.cache_bytes}};
}

}  // namespace inphase::bindings
