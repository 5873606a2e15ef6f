#include "sample/capacity.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "kernels/chunk.h"

namespace inphase {

CacheCapacity plan_capacity(const CacheLayout& layout, const std::vector<Prompt>& prompts,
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
  };
  if (capacity.bytes(layout) <= budget_bytes) {
    return capacity;
  }

  const int64_t longest_bytes = longest_pages * layout.page_bytes();
  require(layout.slot_bytes() + longest_bytes <= budget_bytes, "the longest sequence needs ",
          layout.slot_bytes() + longest_bytes, " bytes of sampling cache, but there are only ",
          budget_bytes, "; lower max_new_tokens or give the cache more memory");
  const int64_t typical_pages =
      std::min(longest_pages, ceil_div(halfway_tokens / std::ssize(prompts), kPageTokens) + 1);
  const int64_t typical_bytes = layout.slot_bytes() + typical_pages * layout.page_bytes();
  const int64_t others = (budget_bytes - layout.slot_bytes() - longest_bytes) / typical_bytes;
  capacity.slots = std::min(slots, 1 + others);
  if (layout.page_bytes() > 0) {
    capacity.pages = (budget_bytes - capacity.slots * layout.slot_bytes()) / layout.page_bytes();
  }
  return capacity;
}

}  // namespace inphase
