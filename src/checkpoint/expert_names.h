#pragma once

#include "layers/parameter_spec.h"

namespace inphase {

/// The per-expert linear layers that make up a section of stacked experts, in row order and all of
/// one size. Names are those of an unstacked checkpoint, without ".weight". Empty for other
/// sections.
inline std::vector<std::string> expert_modules(const Section& section) {
  const size_t end = section.name.rfind('.');
  const std::string kind = section.name.substr(end + 1);
  std::vector<std::string> modules;
  for (int64_t expert = 0; expert < section.stacked; ++expert) {
    const std::string prefix = c10::str(section.name.substr(0, end), ".", expert, ".");
    if (kind == "gate_up_proj") {
      modules.insert(modules.end(), {prefix + "gate_proj", prefix + "up_proj"});
    } else if (kind == "down_proj") {
      modules.push_back(prefix + kind);
    }
  }
  return modules;
}

}  // namespace inphase
