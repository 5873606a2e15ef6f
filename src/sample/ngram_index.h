#pragma once

#include <c10/util/flat_hash_map.h>

#include <array>
#include <span>

#include "core/types.h"

namespace inphase {

/// Which token most often followed each short context, in all the texts that it was given.
class NgramIndex {
 public:
  static constexpr std::array<int64_t, 4> kContextLengths = {2, 4, 8, 16};

  /// Counts the tokens from `first` on. Those before it only serve as context.
  void add(std::span<const int32_t> text, int64_t first = 0);

  /// Predicts up to `count` tokens, each from the longest known context. Stops when no context of
  /// at least `shortest` tokens matches.
  Tokens guess(Tokens text, int64_t count, int64_t shortest = 0) const;

 private:
  /// Boyer and Moore's majority vote. The latest token wins a tie.
  struct Tally {
    int32_t token = 0;
    int32_t lead = 0;
  };

  ska::flat_hash_map<uint64_t, Tally> tallies_;  // by a context's hash
};

}  // namespace inphase
