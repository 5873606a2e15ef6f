#pragma once

#include "layers/cache.h"
#include "sample/request.h"

namespace inphase {

struct CacheCapacity {
  int64_t slots = 0;  // for running sequences
  int64_t pages = 0;
  int64_t pages_per_sequence = 0;
  int64_t prefix_slots = 0;
  int64_t backup_slots = 0;  // the last ones, from which speculation rolls a state back
  int64_t drafting = 0;      // the most sequences in a speculative step
  int64_t ring_pages =
      INT64_MAX;  // limits a sliding window's ring, if no sequence can grow past it

  int64_t all_slots() const { return slots + prefix_slots + backup_slots; }

  int64_t longest_sequence() const;

  int64_t bytes(const CacheLayout& layout) const {
    return all_slots() * layout.with_rings_of(ring_pages).slot_bytes() +
           pages * layout.page_bytes();
  }

  bool covers(const CacheCapacity& other) const {
    return slots >= other.slots && pages >= other.pages &&
           pages_per_sequence >= other.pages_per_sequence && prefix_slots >= other.prefix_slots &&
           backup_slots >= other.backup_slots && drafting >= other.drafting &&
           ring_pages >= other.ring_pages;
  }
};

/// The cache for these prompts: room for every reply at its full length if `budget_bytes` allows,
/// and otherwise the best split of the budget. Refuses a budget that one sequence does not fit in.
CacheCapacity plan_capacity(const CacheLayout& layout, const std::vector<Prompt>& prompts,
                            const SamplingOptions& options, int64_t budget_bytes);

/// The cache for prompts that are yet to come, of up to `context` tokens with their replies.
CacheCapacity plan_service_capacity(const CacheLayout& layout, int64_t context,
                                    const SamplingOptions& options, int64_t budget_bytes);

/// The same for the turns of so many episodes. Each gets room to grow past `context` tokens, as far
/// as the budget allows.
CacheCapacity plan_turn_capacity(const CacheLayout& layout, int64_t context, int64_t episodes,
                                 SamplingOptions options, int64_t budget_bytes);

/// Gives `capacity` those pages for turns, and leaves its slots as they are.
CacheCapacity with_pages_for_turns(CacheCapacity capacity, const CacheLayout& layout,
                                   int64_t context, int64_t episodes, int64_t budget_bytes);

}  // namespace inphase
