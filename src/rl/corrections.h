#pragma once

#include "core/options.h"
#include "rl/sequences.h"

// Importance-sampling corrections for tokens sampled with stale weights or different numerics.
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

  Mode mode{};  // how a weight outside the bounds is treated
  Bounds bounds;
  bool normalize{};                 // the weights get a mean of 1
  std::optional<Bounds> rejection;  // tokens outside these bounds are masked out
  double veto_below{};              // one token with a lower ratio masks out its whole sequence

  bool is_on() const { return mode != Mode::kNone || rejection || veto_below > 0; }

  /// Whether a token's correction depends on no other token.
  bool is_local() const {
    return bounds.level == Level::kToken && !normalize && veto_below == 0 &&
           (!rejection || rejection->level == Level::kToken);
  }
};

/// Each tensor has one value per target.
struct Correction {
  Tensor raw;      // the weight before any bound
  Tensor factors;  // multiplies the policy loss
  Tensor bounded;  // 1 where a bound has changed the weight
  Tensor kept;     // 0 where the token is masked out of every loss term

  Correction map(const std::function<Tensor(const Tensor&)>& change) const {
    return {change(raw), change(factors), change(bounded), change(kept)};
  }
};

/// `gap` is the trainer's log-probability less the sampler's. A local correction works on any
/// device, and needs no `sequences`.
Correction correct(const Tensor& gap, const CorrectionOptions& options, const Sequences* sequences);

}  // namespace inphase
