#pragma once

#include "train/packing.h"

namespace inphase {

/// A token to predict, by its place in its example.
struct TargetPlace {
  const Example* example;
  int64_t token;
};

/// The tokens that each target was sampled among, found by replaying its grammar. They are
/// undefined if no target was sampled under one. An example's targets are adjacent and in order.
ops::TokenMasks target_masks(const std::vector<TargetPlace>& targets);

}  // namespace inphase
