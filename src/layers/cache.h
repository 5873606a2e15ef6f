#pragma once

#include "core/types.h"

namespace inphase {

/// What a model's layers keep between decode steps. Each declares its tensors once, and the sampler
/// sizes, copies and clears them without knowing what they mean.
struct CacheLayout {
  struct Entry {
    std::vector<int64_t> shape;
    at::ScalarType dtype;
    int64_t tokens_per_row = 1;  // for per-token entries; it must divide kPageTokens

    /// True for the delta rule's pending updates. Only decode steps write them, and at a page's
    /// edge all have been applied to the state, so a copy of the slot made there leaves them out.
    bool is_scratch = false;

    /// True for a sliding window's ring, whose first dimension counts tokens.
    bool is_ring = false;
  };

  /// Both return the tensor's index in the Cache.
  size_t add_per_token(Entry entry);
  size_t add_per_slot(Entry entry);

  /// With no ring longer than this many pages, for sequences that are no longer either.
  CacheLayout with_rings_of(int64_t pages) const;

  int64_t page_bytes() const;
  int64_t slot_bytes() const;

  std::vector<Entry> per_token;
  std::vector<Entry> per_slot;
  int64_t conv_width = 0;

  /// Then a decode step's work follows the page table's width, and it takes no drafts.
  bool has_sparse_attention = false;
};

/// Pairs of slots or pages to copy.
struct Copies {
  std::vector<int64_t> from;
  std::vector<int64_t> to;
};

/// The paged KV cache, which grows with a sequence, and each sequence's slot of recurrent state.
class Cache {
 public:
  Cache(const CacheLayout& layout, int64_t slots, int64_t pages, at::Device device);

  const Tensor& per_token(size_t index) const { return per_token_[index]; }  // [page rows, ...]
  const Tensor& per_slot(size_t index) const { return per_slot_[index]; }    // [slots, ...]

  void clear_slots(const std::vector<int64_t>& slots);
  void copy_slots(const Copies& copies);

  /// Copies slots that stand at a page's edge, so that a prefill can go on from them.
  void restore_slots(const Copies& copies);
  void copy_pages(const Copies& copies);

  /// Moves the KV cache into larger tensors, one at a time.
  void grow_to(int64_t pages);

 private:
  at::Device device_;
  int64_t slots_;
  int64_t pages_;
  Tensors per_token_;
  Tensors per_slot_;
  Tensors scratch_;  // the per-slot tensors that are marked is_scratch
};

}  // namespace inphase
