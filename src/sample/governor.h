#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace inphase {

/// Finds out where speculation pays. For each size of batch, to a power of two, it times some steps
/// of either kind, and then keeps to the faster for a long while.
class Governor {
 public:
  static constexpr int64_t kTrialSteps = 12;
  static constexpr int64_t kPeriod = 2048;

  bool should_speculate(int64_t rows) const {
    const Contest& contest = contests_.at(size_class(rows));
    if (contest.steps < 2 * kTrialSteps) {
      return contest.steps < kTrialSteps;
    }
    return contest.tokens[1] * contest.seconds[0] > contest.tokens[0] * contest.seconds[1];
  }

  /// Of a step of the kind that `should_speculate` asked for.
  void note(int64_t rows, int64_t tokens, double seconds) {
    Contest& contest = contests_.at(size_class(rows));
    // The first step of a kind may capture a graph.
    if (contest.steps < 2 * kTrialSteps && contest.steps % kTrialSteps > 0) {
      const size_t kind = should_speculate(rows) ? 1 : 0;
      contest.tokens.at(kind) += static_cast<double>(tokens) / static_cast<double>(rows);
      contest.seconds.at(kind) += seconds;
    }
    if (++contest.steps == kPeriod) {
      contest = {};
    }
  }

 private:
  struct Contest {
    int64_t steps = 0;
    std::array<double, 2> tokens = {};  // for each sequence: in plain steps, and speculative ones
    std::array<double, 2> seconds = {};
  };

  static size_t size_class(int64_t rows) { return std::bit_width(static_cast<uint64_t>(rows - 1)); }

  std::array<Contest, 64> contests_;
};

}  // namespace inphase
