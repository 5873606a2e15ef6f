#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace inphase {

inline constexpr std::string_view kLoraDown = ".lora_A.weight";
inline constexpr std::string_view kLoraUp = ".lora_B.weight";

/// Whether `target` is the module's name, or a dot-separated suffix of it.
inline bool names_module(const std::string& target, const std::string& module) {
  return module == target || module.ends_with("." + target);
}

struct AdapterSite;
using AdapterSites = std::vector<AdapterSite>;

/// A low-rank adapter adds (alpha / rank) B A to the weight of each linear layer that it targets.
struct LoraOptions {
  int64_t rank = 0;  // 0 is off
  double alpha = 0;
  std::vector<std::string> targets;  // empty means every linear layer but the head

  /// In place of one adapter among its parameters, the model takes each row's from the batch. It
  /// lists in `sites` where those may act.
  bool by_row = false;
  std::shared_ptr<AdapterSites> sites;
};

}  // namespace inphase
