#include "sample/prefix_cache.h"

#include <algorithm>

#include "kernels/chunk.h"

namespace inphase {

PrefixCache::Match PrefixCache::find(std::span<const int32_t> tokens) {
  auto best = entries_.end();
  int64_t most_pages = 0;
  for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
    const int64_t common = std::ranges::mismatch(tokens, entry->tokens).in1 - tokens.begin();
    const int64_t pages = common / kernels::kPageTokens;
    if (pages > most_pages && (!has_state_ || pages == std::ssize(entry->pages))) {
      best = entry;
      most_pages = pages;
    }
  }
  if (best == entries_.end()) {
    return {};
  }
  entries_.splice(entries_.end(), entries_, best);
  return {std::span(best->pages).first(most_pages), best->slot};
}

std::optional<PrefixCache::Added> PrefixCache::add(Tokens tokens, std::span<const int32_t> pages) {
  if (find(tokens).pages.size() == pages.size() || (slots_.free_count() == 0 && !evict())) {
    return std::nullopt;
  }
  for (const int32_t page : pages) {
    pages_.share(page);
  }
  entries_.push_back(
      {next_id_++, std::move(tokens), {pages.begin(), pages.end()}, slots_.acquire()});
  return Added{entries_.back().id, entries_.back().slot};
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
