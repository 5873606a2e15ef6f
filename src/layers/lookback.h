#pragma once

#include "ops/batch.h"
#include "parallel/split.h"

namespace inphase {

/// Finds the earlier tokens of a batch's sequences, for layers that read any of them by position.
/// Under CP every rank has all keys, and just its own rows' queries.
class Lookback {
 public:
  Lookback(const ops::Batch& batch, const RankGroup& cp);

  /// With the rows of all ranks.
  const ops::Batch& whole() const { return whole_; }
  int64_t segments() const { return whole_.segments.count(); }

  /// The positions that a segment's rows have in its sequence.
  Range span(int64_t segment) const;

  // Of this rank's rows.
  Tensor positions() const { return whole_.positions.narrow(0, own_.begin, own_.size); }
  const std::vector<int32_t>& host_positions() const { return positions_; }
  const std::vector<int32_t>& host_segments() const { return segments_; }

  /// From this rank's rows to all, differentiably.
  Tensor share(const Tensor& own) const;

  /// Int64: `Batch::key_rows`, also where no segment has a past.
  Tensor key_rows() const;

  /// For a layer that caches just the latest rows of each sequence, in a `ring` [slots, length,
  /// width]: `rows`, and then what the ring held for each segment. The ring takes the new rows.
  Tensor with_recent(const Tensor& rows, const Tensor& ring) const;

  /// Int64 [n, `length`]: for n tokens, the rows of the `length` tokens that end with each, and -1
  /// before a sequence's start. With a cache they are rows of `with_recent`, for a ring as long.
  Tensor find_windows(const std::vector<int32_t>& segments, const std::vector<int32_t>& positions,
                      int64_t length) const;

 private:
  const ops::Batch& whole_;
  RankGroup cp_;
  Range own_;
  std::vector<int32_t> segments_;
  std::vector<int32_t> positions_;
};

}  // namespace inphase
