#pragma once

#include "layers/context.h"
#include "layers/lookback.h"
#include "ops/indexer.h"

namespace inphase {

/// Holds one entry for each block of a sequence's tokens. A token sees the entries of the blocks
/// that end at or before it.
class BlockTable {
 public:
  struct Shape {
    int64_t ratio;          // tokens in a block
    int64_t pooled_tokens;  // that an entry is made from, up to its block's last
    int64_t token_width;
    int64_t entry_width;
  };

  /// Makes an entry from each of the `windows` [entries, pooled tokens], which are rows of `tokens`
  /// or -1. The positions are those of the blocks' last tokens.
  using MakeEntries = std::function<Tensor(const Tensor& tokens, const Tensor& windows,
                                           const Tensor& last_positions)>;

  BlockTable(const LayerContext& context, Shape shape);

  /// Takes this rank's rows, and returns the table of entries: the cache's if there is a cache, and
  /// otherwise the batch's, which may be empty.
  Tensor update(const Tensor& own, const Lookback& lookback, const Cache* cache,
                const MakeEntries& make_entries) const;

  /// The rows of that table that each of this rank's rows sees.
  ops::Candidates visible(const Lookback& lookback) const;

  /// Int64 [rows, ratio * (1 + picks)]: the tokens of each row's incomplete block, and then those
  /// of its `picks` among the entries. They are rows of the cache or the batch, or -1. The ratio
  /// must divide a page.
  Tensor tokens_of(const Tensor& picks, const Lookback& lookback) const;

 private:
  /// The blocks that end within a batch, in row order.
  struct Blocks {
    std::vector<int32_t> segments;
    std::vector<int32_t> last_positions;
    std::vector<int64_t> last_rows;
  };

  Blocks new_blocks(const Lookback& lookback) const;
  Tensor cache_rows_of(const Tensor& token_rows) const;

  Shape shape_;
  int64_t tokens_per_cache_row_;
  size_t cached_recent_;
  size_t cached_entries_;
};

}  // namespace inphase
