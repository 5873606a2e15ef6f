#include "layers/lora_options.h"

#include <algorithm>

namespace inphase {

std::vector<std::string> LoraOptions::targets_of(const std::string& module) const {
  if (rank == 0 || (!experts && is_of_experts(module))) {
    return {};
  }
  const std::string parent = module.substr(0, module.rfind('.'));
  const auto is_named = [&](const std::string& name) {
    return std::ranges::any_of(targets, [&](const auto& each) { return names_module(each, name); });
  };
  std::vector<std::string> names = {module};
  if (is_of_experts(module)) {
    names.push_back(parent);
  }
  // The experts' gate and up projections are one matrix, so they take an adapter only together.
  if (module.ends_with(kExpertsGateUp) && is_named(parent + ".gate_proj") &&
      is_named(parent + ".up_proj")) {
    names.insert(names.end(), {parent + ".gate_proj", parent + ".up_proj"});
  }
  std::vector<std::string> found = targets.empty() ? std::vector<std::string>{kAllLinear} : targets;
  std::erase_if(found, [&](const std::string& target) {
    const auto names_it = [&](const std::string& name) { return names_module(target, name); };
    return target == kAllLinear ? module == kHeadModule : std::ranges::none_of(names, names_it);
  });
  return found;
}

}  // namespace inphase
