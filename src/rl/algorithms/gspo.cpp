// GSPO: GRPO with one probability ratio for a whole reply.

#include "rl/algorithm.h"

namespace inphase {

Algorithm gspo() {
  Algorithm algorithm = grpo();
  algorithm.name = "gspo";
  algorithm.has_sequence_ratio = true;
  return algorithm;
}

}  // namespace inphase
