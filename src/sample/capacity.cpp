#include "sample/capacity.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "kernels/chunk.h"

namespace inphase {
namespace {

/// The most that the slots of a prefix-caching sampler may take.
int64_t bytes_for_slots(const CacheLayout& layout, int64_t context, int64_t budget_bytes) {
  const int64_t longest_bytes = ceil_div(context, kernels::kPageTokens) * layout.page_bytes();
  return std::min(budget_bytes / 2, budget_bytes - longest_bytes);
}

CacheCapacity with_pages_that_fit(CacheCapacity capacity, const CacheLayout& layout,
                                  int64_t budget_bytes) {
  if (layout.page_bytes() > 0) {
    const int64_t for_pages = budget_bytes - capacity.all_slots() * layout.slot_bytes();
    capacity.pages = std::min(capacity.pages, for_pages / layout.page_bytes());
  }
  return capacity;
}

}  // namespace

int64_t CacheCapacity::longest_sequence() const {
  return std::min(pages, pages_per_sequence) * kernels::kPageTokens;
}

CacheCapacity plan_capacity(const CacheLayout& whole_layout, const std::vector<Prompt>& prompts,
                            const SamplingOptions& options, int64_t budget_bytes) {
  using kernels::kPageTokens;
  int64_t longest_pages = 1;
  int64_t halfway_tokens = 0;
  for (const Prompt& prompt : prompts) {
    const int64_t limit = options.reply_limit(prompt);
    const int64_t length = std::ssize(prompt.tokens);
    longest_pages = std::max(longest_pages, ceil_div(length + limit - 1, kPageTokens));
    halfway_tokens += length / options.group_size + limit / 2;
  }
  const int64_t slots = std::min(options.max_sequences, std::ssize(prompts) * options.group_size);

  // The page table's width is rounded up so that the next call's prompts are likely to fit too.
  CacheCapacity capacity = {
      .slots = slots,
      .pages = slots * longest_pages,
      .pages_per_sequence = static_cast<int64_t>(std::bit_ceil<uint64_t>(longest_pages)),
      .backup_slots = options.speculation.backup_slots(slots),
      .drafting = std::min(slots, options.speculation.most_rows()),
  };
  capacity.ring_pages = capacity.pages_per_sequence;
  const CacheLayout layout = whole_layout.with_rings_of(capacity.ring_pages);
  if (capacity.bytes(layout) <= budget_bytes) {
    return capacity;
  }

  const int64_t longest_bytes = longest_pages * layout.page_bytes();
  const int64_t slot_bytes = layout.slot_bytes() * (1 + options.speculation.backup_slots(1));
  require(slot_bytes + longest_bytes <= budget_bytes, "the longest sequence needs ",
          slot_bytes + longest_bytes, " bytes of sampling cache, but there are only ", budget_bytes,
          "; lower max_new_tokens or give the cache more memory");
  const int64_t typical_pages =
      std::min(longest_pages, ceil_div(halfway_tokens / std::ssize(prompts), kPageTokens) + 1);
  const int64_t typical_bytes = slot_bytes + typical_pages * layout.page_bytes();
  capacity.slots = std::min(slots, 1 + (budget_bytes - slot_bytes - longest_bytes) / typical_bytes);
  capacity.backup_slots = std::min(capacity.slots, capacity.backup_slots);
  capacity.drafting = std::min(capacity.slots, capacity.drafting);
  if (layout.page_bytes() > 0) {
    capacity.pages =
        (budget_bytes - capacity.all_slots() * layout.slot_bytes()) / layout.page_bytes();
  }
  return capacity;
}

CacheCapacity plan_service_capacity(const CacheLayout& layout, int64_t context,
                                    const SamplingOptions& options, int64_t budget_bytes) {
  // A sequence has its own slot, two for prefixes, and perhaps a backup.
  const int64_t seat_bytes = layout.slot_bytes() * (3 + options.speculation.backup_slots(1));
  const int64_t longest_pages = ceil_div(context, kernels::kPageTokens);
  const int64_t longest_bytes = longest_pages * layout.page_bytes();
  require(seat_bytes + longest_bytes <= budget_bytes, "a sequence of ", context, " tokens needs ",
          seat_bytes + longest_bytes, " bytes of cache, but there are only ", budget_bytes,
          "; lower --max-length or raise --cache-gib");
  const int64_t for_slots = bytes_for_slots(layout, context, budget_bytes);
  const int64_t seats =
      std::clamp<int64_t>(for_slots / std::max<int64_t>(seat_bytes, 1), 1, options.max_sequences);
  const CacheCapacity capacity = {.slots = seats,
                                  .pages = 2 * seats * longest_pages,
                                  .pages_per_sequence = longest_pages,
                                  .prefix_slots = 2 * seats,
                                  .backup_slots = options.speculation.backup_slots(seats),
                                  .drafting = std::min(seats, options.speculation.most_rows())};
  return with_pages_that_fit(capacity, layout, budget_bytes);
}

CacheCapacity plan_turn_capacity(const CacheLayout& layout, int64_t context, int64_t episodes,
                                 SamplingOptions options, int64_t budget_bytes) {
  options.max_sequences = std::min(options.max_sequences, episodes);
  CacheCapacity capacity = plan_service_capacity(layout, context, options, budget_bytes);
  // An episode that waits for a tool or a seat keeps its two prefixes too.
  const int64_t affordable =
      bytes_for_slots(layout, context, budget_bytes) / std::max<int64_t>(layout.slot_bytes(), 1);
  capacity.prefix_slots += std::clamp<int64_t>(affordable - capacity.all_slots(), 0,
                                               2 * episodes - capacity.prefix_slots);
  return with_pages_for_turns(capacity, layout, context, episodes, budget_bytes);
}

CacheCapacity with_pages_for_turns(CacheCapacity capacity, const CacheLayout& layout,
                                   int64_t context, int64_t episodes, int64_t budget_bytes) {
  constexpr int64_t kGrowth = 4;
  capacity.pages_per_sequence = static_cast<int64_t>(
      std::bit_ceil<uint64_t>(kGrowth * ceil_div(context, kernels::kPageTokens)));
  capacity.pages = episodes * capacity.pages_per_sequence;
  return with_pages_that_fit(capacity, layout, budget_bytes);
}

}  // namespace inphase
