#include "rl/corrections.h"

#include "rl/kl.h"

namespace inphase {
namespace {

using Level = CorrectionOptions::Level;
using Mode = CorrectionOptions::Mode;

Tensor weights_at(Level level, const Tensor& gap, const Sequences* sequences) {
  if (level == Level::kToken) {
    return bounded_exp(gap);
  }
  const Tensor pooled = level == Level::kSequence ? sequences->sum(gap) : sequences->mean(gap);
  return bounded_exp(sequences->spread(pooled));
}

Tensor is_within(const Tensor& weights, const CorrectionOptions::Bounds& bounds) {
  return ((weights >= bounds.low) & (weights <= bounds.high)).to(weights.scalar_type());
}

/// The mean over tokens or, at the sequence levels, over non-empty sequences.
double mean_at(Level level, const Tensor& weights, const Sequences& sequences) {
  const bool by_token = level == Level::kToken;
  const double sum = sequences.total(by_token ? weights : sequences.mean(weights));
  return sum / (by_token ? sequences.total_targets()
                         : sequences.total(sequences.mean(at::ones_like(weights))));
}

}  // namespace

CorrectionOptions CorrectionOptions::read(const Options& options) {
  const auto bounds = [&](const char* level, const char* low, const char* high) {
    const std::map<std::string, Level> levels = {
        {"token", Level::kToken}, {"sequence", Level::kSequence}, {"geometric", Level::kGeometric}};
    return Bounds{options.choose(level, levels), options.number(low), options.number(high)};
  };
  CorrectionOptions correction = {
      .mode = options.choose<Mode>(
          "correction", {{"none", Mode::kNone}, {"clip", Mode::kClip}, {"mask", Mode::kMask}}),
      .bounds = bounds("correction_level", "correction_low", "correction_high"),
      .normalize = options.flag("correction_normalize"),
      .veto_below = options.number("veto_below"),
  };
  if (options.text("reject") != "none") {
    correction.rejection = bounds("reject", "reject_low", "reject_high");
  }
  return correction;
}

Correction correct(const Tensor& gap, const CorrectionOptions& options,
                   const Sequences* sequences) {
  const CorrectionOptions::Bounds& bounds = options.bounds;
  const Tensor raw = weights_at(bounds.level, gap, sequences);
  Correction correction = {raw, at::ones_like(raw), at::zeros_like(raw), at::ones_like(raw)};
  if (options.mode != Mode::kNone) {
    const Tensor within = is_within(raw, bounds);
    correction.factors =
        options.mode == Mode::kClip ? raw.clamp(bounds.low, bounds.high) : raw * within;
    correction.bounded = 1 - within;
  }
  if (options.normalize) {
    const double mean = mean_at(bounds.level, correction.factors, *sequences);
    correction.factors = correction.factors / std::max(mean, 1e-8);
  }
  if (const auto& rejection = options.rejection) {
    correction.kept = is_within(weights_at(rejection->level, gap, sequences), *rejection);
  }
  if (options.veto_below > 0) {
    const Tensor vetoes = (gap < std::log(options.veto_below)).to(gap.scalar_type());
    correction.kept = correction.kept * sequences->spread(sequences->sum(vetoes) == 0);
  }
  return correction;
}

}  // namespace inphase
