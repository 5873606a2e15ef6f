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

  /// The next rows after `state`, which moves past them. An epoch's last batch may be short.
  std::vector<int64_t> take(int64_t batch_size, RunState& state) {
    if (state.rows_done >= std::ssize(rows_)) {
      ++state.epoch;
      state.rows_done = 0;
    }
    arrange(state.epoch);
    const auto first = rows_.begin() + state.rows_done;
    const int64_t count = std::min(batch_size, rows_.end() - first);
    state.rows_done += count;
    return {first, first + count};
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
