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
      contests_ = {};
    }
  }

  bool should_speculate(int64_t rows) const {
    const Contest& contest = contests_.at(size_class(rows));
    if (contest.steps < 2 * kTrialSteps) {
      return contest.steps < kTrialSteps;
    }
    const double tokens_per_step = contest.tokens / contest.speculative_steps;
    return tokens_per_step * typical(contest.seconds[1]) > typical(contest.seconds[0]);
  }

  /// Records a step of the kind that `should_speculate` asked for.
  void note(int64_t rows, int64_t tokens, double seconds) {
    Contest& contest = contests_.at(size_class(rows));
    if (should_speculate(rows)) {
      contest.tokens += static_cast<double>(tokens) / static_cast<double>(rows);
      ++contest.speculative_steps;
    }
    if (contest.steps < 2 * kTrialSteps) {
      contest.seconds.at(contest.steps / kTrialSteps).at(contest.steps % kTrialSteps) = seconds;
    }
    if (++contest.steps == kPeriod) {
      contest = {};
    }
  }

 private:
  using Times = std::array<double, kTrialSteps>;

  struct Contest {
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
  std::array<Contest, 64> contests_;
};

}  // namespace inphase
