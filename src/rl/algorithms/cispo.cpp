// CISPO: the clipped ratio weighs the log-probability, so clipping drops no token's gradient.

#include "rl/algorithm.h"

namespace inphase {
namespace {

PolicyTerm weigh_by_clipped_ratio(const Tensor& ratios, const Tensor& logprobs,
                                  const Tensor& advantages, const Clipping& clipping) {
  const Tensor clipped = ratios.clamp(1 - clipping.low, 1 + clipping.high);
  return {-clipped.detach() * advantages * logprobs, clipped != ratios};
}

}  // namespace

Algorithm cispo() {
  return {.name = "cispo",
          .baseline = grpo().baseline,
          .policy_term = weigh_by_clipped_ratio,
          .options = {"reward_normalization", "std_normalization"}};
}

}  // namespace inphase
