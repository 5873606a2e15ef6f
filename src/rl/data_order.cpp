#include "rl/data_order.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"

namespace inphase {

DataOrder::DataOrder(int64_t row_count, std::vector<DataSet> sets, bool shuffle, uint64_t seed)
    : row_count_(row_count), shuffle_(shuffle) {
  if (sets.empty()) {
    sets.push_back({row_count});
  }
  const RandomKey random = RandomKey(seed).with("shuffle");
  int64_t first_row = 0;
  for (const DataSet& set : sets) {
    require(set.rows > 0 && set.weight > 0 && std::isfinite(set.weight),
            "each set needs a row, and a weight above 0");
    const RandomKey own = sources_.empty() ? random : random.with("set").with(sources_.size());
    sources_.push_back({first_row, set.weight, own, std::vector<int64_t>(set.rows)});
    first_row += set.rows;
  }
  require(first_row == row_count, "the sets have ", first_row, " rows, and not ", row_count);
}

std::vector<int64_t> DataOrder::take(int64_t count, RunState& state) {
  seek(position(state));
  std::vector<int64_t> taken;
  for (; std::ssize(taken) < count; ++state.rows_done) {
    if (state.rows_done >= row_count_) {
      ++state.epoch;
      state.rows_done = 0;
    }
    Source& source = next_source();
    arrange(source, source.taken / std::ssize(source.rows));
    taken.push_back(source.rows[source.taken++ % std::ssize(source.rows)]);
  }
  return taken;
}

/// Starts each set a little short of its share of `position`, and takes the last turns one by one.
void DataOrder::seek(int64_t position) {
  double all_weights = 0;
  for (const Source& source : sources_) {
    all_weights += source.weight;
  }
  const auto surely_done = static_cast<double>(position - std::ssize(sources_));
  int64_t reached = 0;
  for (Source& source : sources_) {
    const auto share = static_cast<int64_t>(surely_done * (source.weight / all_weights));
    reached += source.taken = std::max<int64_t>(share, 0);
  }
  for (; reached < position; ++reached) {
    ++next_source().taken;
  }
}

DataOrder::Source& DataOrder::next_source() {
  return *std::ranges::min_element(sources_, {}, &Source::next_turn);
}

void DataOrder::arrange(Source& source, int64_t pass) const {
  if (std::exchange(source.arranged_pass, pass) == pass) {
    return;
  }
  std::vector<int64_t>& rows = source.rows;
  std::iota(rows.begin(), rows.end(), source.first_row);
  const RandomKey random = source.random.with(pass);
  for (size_t count = rows.size(); shuffle_ && count > 1; --count) {
    std::swap(rows[count - 1], rows[random.with(count).bits() % count]);
  }
}

}  // namespace inphase
