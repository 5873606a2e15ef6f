#pragma once

#include <algorithm>

#include "parallel/rank_group.h"

namespace inphase {

struct Range {
  int64_t begin = 0;
  int64_t size = 0;

  int64_t end() const { return begin + size; }

  Range meet(Range other) const {
    const int64_t first = std::max(begin, other.begin);
    return {first, std::max<int64_t>(std::min(end(), other.end()) - first, 0)};
  }
};

/// A block of a tensor's first two dimensions. A vector counts as one column.
struct Box {
  Range rows;
  Range columns;

  static Box all_of(at::IntArrayRef shape) {
    return {{0, shape[0]}, {0, shape.size() > 1 ? shape[1] : 1}};
  }

  int64_t area() const { return rows.size * columns.size; }
  Box meet(const Box& other) const { return {rows.meet(other.rows), columns.meet(other.columns)}; }

  /// This box, relative to the origin of `frame`.
  Box within(const Box& frame) const {
    return {{rows.begin - frame.rows.begin, rows.size},
            {columns.begin - frame.columns.begin, columns.size}};
  }

  std::vector<int64_t> shape_in(std::vector<int64_t> whole) const {
    whole[0] = rows.size;
    if (whole.size() > 1) {
      whole[1] = columns.size;
    }
    return whole;
  }

  Tensor of(const Tensor& tensor) const {
    const Tensor part = tensor.narrow(0, rows.begin, rows.size);
    return tensor.dim() > 1 ? part.narrow(1, columns.begin, columns.size) : part;
  }
};

/// How one tensor is sharded under TP, as seen by this rank.
struct Split {
  /// A replicated tensor whose gradient is a partial sum on each rank.
  static Split summed_copy() { return {.summed = true}; }

  /// Shards each of the consecutive `runs` of rows evenly. The TP size must divide each run.
  static Split of_rows(const RankGroup& tp, const std::vector<int64_t>& runs) {
    Split split;
    int64_t first = 0;
    for (const int64_t run : runs) {
      const Range share = {first + tp.rank() * (run / tp.size()), run / tp.size()};
      if (!split.ranges.empty() && split.ranges.back().end() == share.begin) {
        split.ranges.back().size += share.size;
      } else {
        split.ranges.push_back(share);
      }
      first += run;
    }
    return split;
  }

  static Split of_columns(const RankGroup& tp, int64_t columns) {
    return {.ranges = of_rows(tp, {columns}).ranges, .by_columns = true};
  }

  /// This rank's size along the sharded dimension, whose full size is `whole`.
  int64_t size(int64_t whole) const {
    int64_t sum = 0;
    for (const Range& range : ranges) {
      sum += range.size;
    }
    return ranges.empty() ? whole : sum;
  }

  /// How many adjacent ranks hold the same shard.
  int64_t holders(const RankGroup& tp) const { return ranges.empty() ? tp.size() : copies; }

  std::vector<Range> ranges;  // concatenated on this rank; empty means the whole tensor
  bool by_columns = false;    // if so, there is just one range
  int64_t copies = 1;
  bool summed = false;  // the holders' gradients need an all-reduce
};

}  // namespace inphase
