#pragma once

#include <array>
#include <span>

#include "sample/sequence.h"

namespace inphase {

/// Decides when speculative decoding pays, from how many tokens were guessed right lately, and
/// from the times of both kinds of step at each power-of-two batch size.
class SpeculationTuner {
 public:
  static constexpr int64_t kTrialSteps = 8;  // that a kind of step is timed for
  static constexpr int64_t kPeriod = 2048;   // steps after which both are timed again

  /// Discards the measurements if the settings have changed.
  void judge(const Speculation& speculation);

  bool should_speculate(std::span<Sequence* const> sequences) const;

  /// Records a step of these sequences, whose hit rates include its tokens.
  void note(std::span<Sequence* const> sequences, bool was_speculative, double seconds);

 private:
  struct Trial {
    bool is_over() const { return steps == kTrialSteps; }
    double typical_seconds() const;

    int64_t steps = 0;
    std::array<double, kTrialSteps> seconds = {};
  };

  struct Comparison {
    int64_t steps = 0;
    Trial plain;
    Trial speculative;
  };

  Speculation judged_;
  std::array<Comparison, 64> comparisons_;
  double usual_hit_rate_ = 0;  // which new sequences are expected to have
  int64_t run_ = 0;            // steps of the same kind in a row
  bool is_speculating_ = false;
};

}  // namespace inphase
