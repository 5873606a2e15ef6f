#include "checkpoint/peft_experts.h"

#include <algorithm>

#include "core/error.h"
#include "layers/lora_options.h"

namespace inphase {
namespace {

constexpr std::string_view kInnerWrapper = ".base_layer";

/// The module that the outermost wrapper of `experts` adapts.
std::string outer_module(const std::string& experts, bool has_inner, const Json& config,
                         const Path& file) {
  const Json targets = config.value("target_parameters", Json());
  const auto is_target = [&](const std::string& module) {
    return std::any_of(targets.begin(), targets.end(), [&](const Json& target) {
      return target.is_string() && names_module(target.get<std::string>(), module);
    });
  };
  const std::string gate_up = experts + ".gate_up_proj";
  const std::string down = experts + ".down_proj";
  require(has_inner ? is_target(gate_up) && is_target(down) : is_target(gate_up) != is_target(down),
          file.string(), " holds factors of ", experts,
          " that do not match the target_parameters of its config");
  return is_target(down) ? down : gate_up;
}

}  // namespace

std::string peft_wrapper_of(const std::string& module, const std::vector<std::string>& modules) {
  const std::string experts = module.substr(0, module.rfind('.'));
  const bool is_inner =
      module.ends_with(kExpertsGateUp) && std::ranges::count(modules, experts + ".down_proj") > 0;
  return c10::str(experts, is_inner ? kInnerWrapper : "");
}

Tensor experts_up_to_peft(const Tensor& up, int64_t experts) {
  return up.unflatten(0, {experts, -1}).permute({1, 2, 0}).flatten(1).contiguous();
}

std::map<std::string, Tensor> experts_from_peft(const std::map<std::string, Tensor>& tensors,
                                                const Json& config, int64_t rank,
                                                const Path& file) {
  std::map<std::string, Tensor> converted;
  for (const auto& [name, values] : tensors) {
    const std::string_view suffix = name.ends_with(kLoraUp) ? kLoraUp : kLoraDown;
    const bool is_inner = name.ends_with(c10::str(".experts", kInnerWrapper, suffix));
    if (!is_inner && !name.ends_with(c10::str(".experts", suffix))) {
      converted[name] = values;
      continue;
    }
    const std::string experts =
        name.substr(0, name.size() - suffix.size() - (is_inner ? kInnerWrapper.size() : 0));
    const bool has_inner = tensors.contains(c10::str(experts, kInnerWrapper, suffix));
    const std::string outer = outer_module(experts, has_inner, config, file);
    require(values.dim() == 2 && values.numel() > 0 &&
                values.size(suffix == kLoraUp ? 1 : 0) % rank == 0,
            file.string(), ": ", name, " has the shape ", values.sizes(),
            ", which is not that of stacked factors of rank ", rank);
    converted[c10::str(is_inner ? experts + ".gate_up_proj" : outer, suffix)] =
        suffix == kLoraUp
            ? values.unflatten(1, {rank, -1}).permute({2, 0, 1}).flatten(0, 1).contiguous()
            : values;
  }
  return converted;
}

}  // namespace inphase
