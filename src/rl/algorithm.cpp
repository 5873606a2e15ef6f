#include "rl/algorithm.h"

#include <algorithm>

namespace inphase {

PolicyTerm clipped_objective(const Tensor& ratios, const Tensor& /*logprobs*/,
                             const Tensor& advantages, const Clipping& clipping) {
  const Tensor plain = -advantages * ratios;
  const Tensor clipped = -advantages * ratios.clamp(1 - clipping.low, 1 + clipping.high);
  const Tensor is_clipped = clipped > plain;
  Tensor loss = at::where(is_clipped, clipped, plain);
  if (clipping.dual) {
    const Tensor ceiling = -*clipping.dual * advantages;
    loss = at::where((advantages < 0) & (loss > ceiling), ceiling, loss);
  }
  return {loss, is_clipped};
}

const std::vector<Algorithm>& all_algorithms() {
#define INPHASE_MAKE_ALGORITHM(name) name(),
  static const std::vector<Algorithm> all = {INPHASE_FOR_EACH_ALGORITHM(INPHASE_MAKE_ALGORITHM)};
#undef INPHASE_MAKE_ALGORITHM
  return all;
}

const Algorithm& find_algorithm(const std::string& name) {
  const auto found = std::ranges::find(all_algorithms(), name, &Algorithm::name);
  require(found != all_algorithms().end(), "unknown algorithm '", name, "'");
  return *found;
}

}  // namespace inphase
