#pragma once

#include "layers/cache.h"
#include "sample/request.h"

namespace inphase {

struct CacheCapacity {
  int64_t slots = 0;
  int64_t pages = 0;
  int64_t pages_per_sequence = 0;

  int64_t bytes(const CacheLayout& layout) const {
    return slots * layout.slot_bytes() + pages * layout.page_bytes();
  }

  bool covers(const CacheCapacity& other) const {
    return slots >= other.slots && pages >= other.pages &&
           pages_per_sequence >= other.pages_per_sequence;
  }
};

/// The cache for these prompts: room for every reply at its full length if `budget_bytes` allows,
/// and otherwise the best split of the budget. Refuses a budget that one sequence does not fit in.
CacheCapacity plan_capacity(const CacheLayout& layout, const std::vector<Prompt>& prompts,
                            const SamplingOptions& options, int64_t budget_bytes);

}  // namespace inphase
