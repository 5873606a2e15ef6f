#pragma once

#include <map>

#include "core/files.h"
#include "core/types.h"

// How peft stores adapters on stacked experts, its `target_parameters`.
//
// It wraps the module `experts` once for each targeted parameter, so the factors are named after
// the wrappers: `experts` for the outer one, and with two, `experts.base_layer` for gate_up_proj's.
// A is stacked as ours is. B is [out, rank * experts], with the expert's number running fastest.
namespace inphase {

/// The wrapper's name for a module of experts. `modules` lists all that have an adapter.
std::string peft_wrapper_of(const std::string& module, const std::vector<std::string>& modules);

/// From [experts * out, rank].
Tensor experts_up_to_peft(const Tensor& up, int64_t experts);

/// The tensors of an adapter's `file`, with those of experts in the engine's names and layout.
std::map<std::string, Tensor> experts_from_peft(const std::map<std::string, Tensor>& tensors,
                                                const Json& config, int64_t rank, const Path& file);

}  // namespace inphase
