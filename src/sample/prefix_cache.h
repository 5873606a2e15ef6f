#pragma once

#include <list>
#include <span>

#include "core/types.h"
#include "sample/pool.h"

namespace inphase {

/// Whole pages of tokens that were computed before. A recurrent state cannot be cut back, so each
/// entry also keeps a slot with the state at its end.
class PrefixCache {
 public:
  struct Match {
    std::span<const int32_t> pages;
    int32_t slot = -1;
  };

  /// Without state, the first pages of an entry serve as well as all of them.
  PrefixCache(Pool& slots, Pool& pages, bool has_state)
      : slots_(slots), pages_(pages), has_state_(has_state) {}

  /// The most pages that `tokens` begin with. It holds until the next eviction.
  Match find(std::span<const int32_t> tokens);

  struct Added {
    int64_t entry;
    int32_t slot;  // into which the caller must copy the state
  };

  /// Nothing if it has those tokens already, or no slot can be had.
  std::optional<Added> add(Tokens tokens, std::span<const int32_t> pages,
                           std::optional<int64_t> episode);

  /// Makes an episode's entries the first to be evicted.
  void demote(int64_t episode);

  /// An entry that has gone is no fault.
  void remove(int64_t entry);

  /// Removes the entry that was used longest ago, or returns false.
  bool evict();

 private:
  struct Entry {
    int64_t id;
    Tokens tokens;
    std::vector<int32_t> pages;
    int32_t slot;
    std::optional<int64_t> episode;
  };

  void erase(std::list<Entry>::iterator entry);

  Pool& slots_;
  Pool& pages_;
  bool has_state_;
  std::list<Entry> entries_;  // the latest to be used comes last
  int64_t next_id_ = 0;
};

}  // namespace inphase
