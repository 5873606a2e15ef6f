// On-policy distillation: the only signal is the KL to --teacher, which any algorithm may add.

#include "rl/algorithm.h"

namespace inphase {

Algorithm distill() {
  return {.name = "distill", .uses_rewards = false, .options = {"eps_clip_c"}};
}

}  // namespace inphase
