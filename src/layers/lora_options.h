#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace inphase {

inline constexpr std::string_view kLoraDown = ".lora_A.weight";
inline constexpr std::string_view kLoraUp = ".lora_B.weight";

inline constexpr const char* kHeadModule = "lm_head";
inline constexpr const char* kAllLinear = "all-linear";  // a target: everything but the head

// A layer's routed experts count as these two modules, each with an A and a B for every expert.
inline constexpr std::string_view kExpertsGateUp = ".experts.gate_up_proj";
inline constexpr std::string_view kExpertsDown = ".experts.down_proj";

inline bool is_of_experts(const std::string& module) {
  return module.ends_with(kExpertsGateUp) || module.ends_with(kExpertsDown);
}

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
  std::vector<std::string> targets;  // empty means `kAllLinear`
  bool experts = true;               // if false, no target reaches routed experts

  /// In place of one adapter among its parameters, the model takes each row's from the batch. It
  /// lists in `sites` where those may act.
  bool by_row = false;
  std::shared_ptr<AdapterSites> sites;

  /// The targets that give the module an adapter. It has none if there are none.
  std::vector<std::string> targets_of(const std::string& module) const;
  bool adapts(const std::string& module) const { return !targets_of(module).empty(); }
};

}  // namespace inphase
