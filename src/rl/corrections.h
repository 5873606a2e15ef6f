#pragma once

#include "core/options.h"
#include "rl/sequences.h"

// Importance weights for tokens that other weights, or other arithmetic, have sampled.
namespace inphase {

struct CorrectionOptions {
  enum class Mode { kNone, kClip, kMask };
  enum class Level { kToken, kSequence, kGeometric };

  /// A token's weight is its own ratio, or its sequence's product or geometric mean of them.
  struct Bounds {
    Level level{};
    double low{};
    double high{};
  };

  static CorrectionOptions read(const Options& options);

  Mode mode{};  // what becomes of a weight outside the bounds
  Bounds bounds;
  bool normalize{};                 // the weights get a mean of 1
  std::optional<Bounds> rejection;  // tokens outside these leave the loss
  double veto_below{};              // a token with a lower ratio takes its sequence out of the loss

  bool is_on() const { return mode != Mode::kNone || rejection || veto_below > 0; }

  /// Whether a token's correction depends on no other token.
  bool is_local() const {
    return bounds.level == Level::kToken && !normalize && veto_below == 0 &&
           (!rejection || rejection->level == Level::kToken);
  }
};

/// For each target.
struct Correction {
  Tensor raw;      // the weight before any bound
  Tensor factors;  // of the policy's loss
  Tensor bounded;  // 1 where a bound has changed the weight
  Tensor kept;     // 0 where the token leaves all terms of the loss

  Correction map(const std::function<Tensor(const Tensor&)>& change) const {
    return {change(raw), change(factors), change(bounded), change(kept)};
  }
};

/// `gap` is the trainer's log-probability less the sampler's. A local correction works on any
/// device, and needs no `sequences`.
Correction correct(const Tensor& gap, const CorrectionOptions& options, const Sequences* sequences);

}  // namespace inphase
