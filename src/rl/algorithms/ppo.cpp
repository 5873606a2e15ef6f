// PPO: generalised advantage estimation over a critic's values.

#include "rl/algorithm.h"

namespace inphase {
namespace {

Advantages against_critic(const AdvantageInputs& inputs, const Options& options) {
  const Tensor advantages =
      gae(inputs, inputs.values, options.number("gamma"), options.number("gae_lambda"));
  return {advantages, advantages + inputs.values};
}

}  // namespace

Algorithm ppo() {
  return {.name = "ppo",
          .advantages = against_critic,
          .has_critic = true,
          .whitens = true,
          .options = {"kl_coef", "gamma", "gae_lambda", "value_clip", "critic_lr",
                      "critic_warmup_steps", "eps_clip_c"}};
}

}  // namespace inphase
