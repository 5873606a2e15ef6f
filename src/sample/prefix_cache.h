#pragma once

#include <list>
#include <span>

#include "core/image.h"
#include "sample/pool.h"

namespace inphase {

/// Caches prefixes in whole KV pages. A recurrent state cannot be rolled back, so each entry also
/// keeps a slot with the state at its end.
class PrefixCache {
 public:
  struct Match {
    std::span<const int32_t> pages;
    int32_t slot = -1;
  };

  /// Without recurrent state, any leading pages of an entry can match, not only the whole entry.
  PrefixCache(Pool& slots, Pool& pages, bool has_state)
      : slots_(slots), pages_(pages), has_state_(has_state) {}

  /// The longest cached prefix of `tokens` that also has the same pixels and adapter. The result is
  /// valid until the next eviction.
  Match find(std::span<const int32_t> tokens, std::span<const Image> images, int64_t adapter);

  struct Added {
    int64_t entry;
    int32_t slot;  // into which the caller must copy the state
  };

  /// Returns nullopt if the tokens are cached already, or no slot is available. With `supersedes`,
  /// the episode's other entries become the first to be evicted.
  std::optional<Added> add(Tokens tokens, Images images, int64_t adapter,
                           std::span<const int32_t> pages, std::optional<int64_t> episode,
                           bool supersedes);

  /// Does nothing if the entry was already evicted.
  void remove(int64_t entry);

  /// Evicts the least recently used entry. Returns false if the cache is empty.
  bool evict();

 private:
  struct Entry {
    int64_t id;
    Tokens tokens;
    Images images;
    int64_t adapter;
    std::vector<int32_t> pages;
    int32_t slot;
    std::optional<int64_t> episode;
  };

  void demote(int64_t episode, int64_t spared_entry);
  void erase(std::list<Entry>::iterator entry);

  Pool& slots_;
  Pool& pages_;
  bool has_state_;
  std::list<Entry> entries_;  // most recently used last
  int64_t next_id_ = 0;
};

}  // namespace inphase
