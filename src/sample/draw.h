#pragma once

#include "models/model.h"
#include "sample/sequence.h"

namespace inphase {

/// The distribution of each row of a step, as runs of rows that have the same.
class RowDistributions {
 public:
  void append(ops::Distribution distribution, int64_t rows) {
    if (runs_.empty() || runs_.back().distribution != distribution) {
      runs_.push_back({distribution, rows_});
    }
    rows_ += rows;
  }

  /// The one that all rows have, if they do.
  std::optional<ops::Distribution> common() const {
    return runs_.size() == 1 ? std::optional(runs_.front().distribution) : std::nullopt;
  }

  /// Writes int32 [2, rows]: a token for each row of `hidden`, and the bits of its log-probability.
  /// Rows past those that were appended pad the last run.
  void draw(const Model& model, const Tensor& hidden, const Tensor& uniforms,
            Tensor& results) const;

 private:
  struct Run {
    ops::Distribution distribution;
    int64_t first_row;
  };

  std::vector<Run> runs_;
  int64_t rows_ = 0;
};

/// Brings those with the same distribution together, and otherwise keeps their order.
void sort_by_distribution(std::vector<Sequence*>& sequences);

}  // namespace inphase
