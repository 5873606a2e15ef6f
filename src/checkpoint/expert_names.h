#pragma once

#include "layers/parameter_spec.h"

namespace inphase {

/// The linear layers that make up a section of all experts, in the order of their rows. They are
/// equally large, and are named as in a file that stores experts apart, but without ".weight".
/// Empty for any other section.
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
