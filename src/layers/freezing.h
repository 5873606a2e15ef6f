#pragma once

#include "layers/parameter.h"

namespace inphase {

/// Which tensors a run leaves as they are. A pattern is a run of a name's dotted parts, with a
/// shell's wildcards: `experts`, `layers.2[0-3]` or `layers.*.mlp.down_proj`.
struct Freezing {
  std::vector<std::string> only_trained;  // if there are any, all else is frozen
  std::vector<std::string> frozen;

  bool is_on() const { return !only_trained.empty() || !frozen.empty(); }

  /// Refuses to freeze only some of the tensors that are fused into one parameter.
  void apply(Parameters& parameters) const;

  /// For a whole model, after `apply`: refuses a pattern that matches nothing, and a model that is
  /// left with nothing to train.
  void check(const Parameters& parameters) const;
};

}  // namespace inphase
