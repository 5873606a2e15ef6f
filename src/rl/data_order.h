#pragma once

#include <vector>

#include "checkpoint/run_state.h"
#include "core/random.h"

namespace inphase {

/// One of the sets that a run mixes. Their rows are numbered through, set after set.
struct DataSet {
  int64_t rows = 0;
  double weight = 1;
};

/// The order in which a run visits its rows. The sets take turns, as evenly as their weights allow,
/// and each goes through a permutation of its rows that the seed fixes, and then through another.
/// So a row depends only on its position in the order, and resuming needs no other state.
class DataOrder {
 public:
  /// With no `sets`, all rows are one.
  DataOrder(int64_t row_count, std::vector<DataSet> sets, bool shuffle, uint64_t seed);

  /// How many rows have been taken, over all epochs.
  int64_t position(const RunState& state) const {
    return state.epoch * row_count_ + state.rows_done;
  }

  /// Returns the next `count` rows, and advances `state` past them.
  std::vector<int64_t> take(int64_t count, RunState& state);

 private:
  struct Source {
    int64_t first_row;
    double weight;
    RandomKey random;
    std::vector<int64_t> rows;
    int64_t arranged_pass = -1;
    int64_t taken = 0;

    double next_turn() const { return (static_cast<double>(taken) + 0.5) / weight; }
  };

  void seek(int64_t position);
  Source& next_source();
  void arrange(Source& source, int64_t pass) const;

  int64_t row_count_;
  bool shuffle_;
  std::vector<Source> sources_;
};

}  // namespace inphase
