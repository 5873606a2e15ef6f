#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <numeric>

#include "sample/request.h"

namespace inphase {

/// Decides when speculative decoding pays. For each power-of-two batch size it times some
/// speculative and plain steps, then speculates while the accepted tokens outweigh the slower
/// steps.
class SpeculationTuner {
 public:
  static constexpr int64_t kTrialSteps = 12;
  static constexpr int64_t kPeriod = 2048;

  /// Discards the measurements if the speculation settings have changed.
  void judge(const Speculation& speculation) {
    if (speculation.is_on() && speculation != judged_) {
      judged_ = speculation;
      comparisons_ = {};
    }
  }

  bool should_speculate(int64_t rows) const {
    const Comparison& comparison = comparisons_.at(size_class(rows));
    if (comparison.steps < 2 * kTrialSteps) {
      return comparison.steps < kTrialSteps;
    }
    const double tokens_per_step = comparison.tokens / comparison.speculative_steps;
    return tokens_per_step * typical(comparison.seconds[1]) > typical(comparison.seconds[0]);
  }

  /// Records a step of the kind that `should_speculate` asked for.
  void note(int64_t rows, int64_t tokens, double seconds) {
    Comparison& comparison = comparisons_.at(size_class(rows));
    if (should_speculate(rows)) {
      comparison.tokens += static_cast<double>(tokens) / static_cast<double>(rows);
      ++comparison.speculative_steps;
    }
    if (comparison.steps < 2 * kTrialSteps) {
      comparison.seconds.at(comparison.steps / kTrialSteps).at(comparison.steps % kTrialSteps) =
          seconds;
    }
    if (++comparison.steps == kPeriod) {
      comparison = {};
    }
  }

 private:
  using Times = std::array<double, kTrialSteps>;

  struct Comparison {
    int64_t steps = 0;
    double speculative_steps = 0;
    double tokens = 0;                  // per sequence, summed over the speculative steps
    std::array<Times, 2> seconds = {};  // of the speculative trial, then the plain one
  };

  /// A trimmed mean: graph captures are slow, and the first plain step waits for nothing.
  static double typical(Times times) {
    std::ranges::sort(times);
    return std::accumulate(times.begin() + 2, times.end() - 2, 0.0) / (kTrialSteps - 4);
  }

  static size_t size_class(int64_t rows) { return std::bit_width(static_cast<uint64_t>(rows - 1)); }

  Speculation judged_;
  std::array<Comparison, 64> comparisons_;
};

}  // namespace inphase
