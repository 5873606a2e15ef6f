#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "checkpoint/run_state.h"
#include "core/random.h"

namespace inphase {

/// The order in which a run visits its rows: in each epoch, a permutation that the seed fixes.
class DataOrder {
 public:
  DataOrder(int64_t row_count, bool shuffle, uint64_t seed)
      : rows_(row_count), shuffle_(shuffle), random_(RandomKey(seed).with("shuffle")) {}

  /// How many rows have been taken, over all epochs.
  int64_t position(const RunState& state) const {
    return state.epoch * std::ssize(rows_) + state.rows_done;
  }

  /// Returns the next `count` rows, and advances `state` past them.
  std::vector<int64_t> take(int64_t count, RunState& state) {
    std::vector<int64_t> taken;
    while (std::ssize(taken) < count) {
      if (state.rows_done >= std::ssize(rows_)) {
        ++state.epoch;
        state.rows_done = 0;
      }
      arrange(state.epoch);
      taken.push_back(rows_[state.rows_done++]);
    }
    return taken;
  }

 private:
  void arrange(int64_t epoch) {
    if (std::exchange(arranged_epoch_, epoch) == epoch) {
      return;
    }
    std::iota(rows_.begin(), rows_.end(), 0);
    const RandomKey random = random_.with(epoch);
    for (size_t count = rows_.size(); shuffle_ && count > 1; --count) {
      std::swap(rows_[count - 1], rows_[random.with(count).bits() % count]);
    }
  }

  std::vector<int64_t> rows_;
  bool shuffle_;
  RandomKey random_;
  int64_t arranged_epoch_ = -1;
};

}  // namespace inphase
