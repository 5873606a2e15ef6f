#include "sample/speculation_tuner.h"

#include <algorithm>
#include <bit>

namespace inphase {
namespace {

constexpr double kLeastCost = 1.1;  // of a speculative step, in plain ones, until it is timed

// A change of kind drains the queue of steps, so it must promise this gain.
constexpr double kGainToStart = 1.05;

size_t size_class(size_t rows) {
  return std::bit_width(rows - 1);
}

}  // namespace

/// The median, since a step that captures a graph is slow.
double SpeculationTuner::Trial::typical_seconds() const {
  auto sorted = seconds;
  std::ranges::sort(sorted);
  return sorted[kTrialSteps / 2];
}

void SpeculationTuner::judge(const Speculation& speculation) {
  if (speculation.is_on() && speculation != judged_) {
    *this = {};
    judged_ = speculation;
  }
}

bool SpeculationTuner::should_speculate(std::span<Sequence* const> sequences) const {
  const auto& [steps, plain, speculative] = comparisons_.at(size_class(sequences.size()));
  // Guesses from text are scored during plain steps too, but the head's only by trying them.
  if (judged_.method == Speculation::Method::kMtp && !speculative.is_over()) {
    return true;
  }
  if (!plain.is_over()) {
    return false;
  }
  // A batch ends with its slowest reply.
  double least_hit_rate = 1;
  for (const Sequence* sequence : sequences) {
    least_hit_rate = std::min(least_hit_rate, sequence->hits.rate(usual_hit_rate_));
  }
  const double cost =
      speculative.is_over() ? speculative.typical_seconds() / plain.typical_seconds() : kLeastCost;
  return cost * (1 - least_hit_rate) * (is_speculating_ ? 1 : kGainToStart) < 1;
}

void SpeculationTuner::note(std::span<Sequence* const> sequences, bool was_speculative,
                            double seconds) {
  run_ = std::exchange(is_speculating_, was_speculative) == was_speculative ? run_ + 1 : 0;
  double rates = 0;
  for (const Sequence* sequence : sequences) {
    rates += sequence->hits.rate(usual_hit_rate_);
  }
  usual_hit_rate_ = rates / static_cast<double>(sequences.size());

  Comparison& comparison = comparisons_.at(size_class(sequences.size()));
  // The first plain step waits for none, and the first speculative one captures or catches up.
  if (Trial& trial = was_speculative ? comparison.speculative : comparison.plain;
      run_ > 0 && !trial.is_over()) {
    trial.seconds.at(trial.steps++) = seconds;
  }
  if (++comparison.steps == kPeriod) {
    comparison = {};
  }
}

}  // namespace inphase
