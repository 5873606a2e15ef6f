#include "sample/prefix_cache.h"

#include <algorithm>

#include "kernels/chunk.h"

namespace inphase {

using kernels::kPageTokens;

PrefixCache::Match PrefixCache::find(std::span<const int32_t> tokens, std::span<const Image> images,
                                     int64_t adapter) {
  auto best = entries_.end();
  int64_t most_pages = 0;
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    // Entries often begin alike, so comparing the last required page first rules most out cheaply.
    const int64_t end = (has_state_ ? std::ssize(entry->pages) : most_pages + 1) * kPageTokens;
    if (end <= most_pages * kPageTokens ||
        end > std::min(std::ssize(tokens), std::ssize(entry->tokens)) ||
        !std::ranges::equal(tokens.first(end).last(kPageTokens),
                            std::span(entry->tokens).first(end).last(kPageTokens))) {
      continue;
    }
    const int64_t common =
        entry->adapter != adapter
            ? 0
            : std::min<int64_t>(std::ranges::mismatch(tokens, entry->tokens).in1 - tokens.begin(),
                                first_difference(images, entry->images));
    if (common >= end) {
      best = entry;
      most_pages = common / kPageTokens;
    }
  }
  if (best == entries_.end()) {
    return {};
  }
  entries_.splice(entries_.end(), entries_, best);
  return {std::span(best->pages).first(most_pages), best->slot};
}

std::optional<PrefixCache::Added> PrefixCache::add(Tokens tokens, Images images, int64_t adapter,
                                                   std::span<const int32_t> pages,
                                                   std::optional<int64_t> episode,
                                                   bool supersedes) {
  // Finding an entry makes it the most recent, so the demotion must come after that.
  const bool is_cached = find(tokens, images, adapter).pages.size() == pages.size();
  if (episode && supersedes) {
    demote(*episode, is_cached ? entries_.back().id : -1);
  }
  if (is_cached || (slots_.free_count() == 0 && !evict())) {
    return std::nullopt;
  }
  for (const int32_t page : pages) {
    pages_.share(page);
  }
  entries_.push_back({next_id_++,
                      std::move(tokens),
                      std::move(images),
                      adapter,
                      {pages.begin(), pages.end()},
                      slots_.acquire(),
                      episode});
  return Added{entries_.back().id, entries_.back().slot};
}

void PrefixCache::demote(int64_t episode, int64_t spared_entry) {
  for (auto next = entries_.begin(); next != entries_.end();) {
    if (const auto entry = next++; entry->episode == episode && entry->id != spared_entry) {
      entries_.splice(entries_.begin(), entries_, entry);
    }
  }
}

void PrefixCache::remove(int64_t entry) {
  if (const auto found = std::ranges::find(entries_, entry, &Entry::id); found != entries_.end()) {
    erase(found);
  }
}

bool PrefixCache::evict() {
  if (entries_.empty()) {
    return false;
  }
  erase(entries_.begin());
  return true;
}

void PrefixCache::erase(std::list<Entry>::iterator entry) {
  slots_.release(entry->slot);
  for (const int32_t page : entry->pages) {
    pages_.release(page);
  }
  entries_.erase(entry);
}

}  // namespace inphase
