#pragma once

#include "layers/cache.h"
#include "ops/batch.h"
#include "parallel/split.h"

namespace inphase {

/// Finds the earlier tokens of a batch's sequences, for layers that read any of them by position.
/// Under CP every rank has all keys, and just its own rows' queries. In a decode step nothing is
/// known on the host, so there are no segments.
class Lookback {
 public:
  Lookback(const ops::Batch& batch, const RankGroup& cp);

  /// The batch with the rows of all CP ranks.
  const ops::Batch& whole() const { return whole_; }
  int64_t segments() const { return whole_.segments.count(); }

  bool is_decode_step() const { return whole_.is_decode_step(); }

  /// The positions that a segment's rows have in its sequence.
  Range span(int64_t segment) const;

  // For each of this rank's rows:
  Tensor positions() const { return whole_.positions.narrow(0, own_.begin, own_.size); }
  const std::vector<int32_t>& host_positions() const { return positions_; }
  const std::vector<int32_t>& host_segments() const { return segments_; }

  /// A differentiable all-gather of rows over CP.
  Tensor share(const Tensor& own) const;

  /// Int64: `Batch::key_rows`, made explicit even if no segment has earlier tokens.
  Tensor key_rows() const;

  /// The table that `key_rows` counts in, with this rank's `rows` in it: the per-token `entry` of
  /// the cache, or without one the rows of all CP ranks.
  Tensor table_with(const Tensor& rows, const Cache* cache, size_t entry) const;

  /// For sliding-window layers, which cache recent rows in a `ring` [slots, length, width]. Writes
  /// the new rows into it, and returns a table that has them and the recent ones.
  Tensor with_recent(const Tensor& rows, const Tensor& ring) const;

  /// Int64 [n, `length`]: the rows of the window that ends at each of n tokens, with -1 before a
  /// sequence's start. With a cache they index the result of `with_recent`, for a ring of `length`.
  Tensor find_windows(const std::vector<int32_t>& segments, const std::vector<int32_t>& positions,
                      int64_t length) const;

  /// The same for this rank's rows.
  Tensor own_windows(int64_t length) const;

 private:
  const ops::Batch& whole_;
  RankGroup cp_;
  Range own_;
  std::vector<int32_t> segments_;
  std::vector<int32_t> positions_;
};

}  // namespace inphase
