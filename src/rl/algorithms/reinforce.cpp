// REINFORCE++: a token's advantage is its discounted return.

#include "rl/algorithm.h"

namespace inphase {
namespace {

Advantages discounted_returns(const AdvantageInputs& inputs, const Options& options) {
  const Tensor no_values = at::zeros_like(inputs.penalties);
  const Tensor returns = gae(inputs, no_values, options.number("gamma"), /*lambda=*/1);
  return {returns, returns};
}

}  // namespace

Algorithm reinforce() {
  return {.name = "reinforce++",
          .advantages = discounted_returns,
          .whitens = true,
          .options = {"kl_coef", "gamma", "eps_clip_c"}};
}

}  // namespace inphase
