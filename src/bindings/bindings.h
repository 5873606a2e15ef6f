#pragma once

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "core/error.h"
#include "core/options.h"
#include "ops/numerics.h"
#include "rl/hooks.h"

// The engine's Python interface, `inphase._engine`.
namespace inphase::bindings {

namespace py = pybind11;

inline ops::Numerics numerics_of(bool exact) {
  return exact ? ops::Numerics::kExact : ops::Numerics::kFast;
}

/// Engine calls run without the GIL: autograd insists on it, and other Python threads go on.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_parallel(py::module_& module);
void bind_steering(py::module_& module);
void bind_model(py::module_& module);
void bind_groups(py::module_& module);
void bind_adapter_weights(py::module_& module);
void bind_adapter_training(py::module_& module);
void bind_service(py::module_& module);
void bind_checkpoint(py::module_& module);
void bind_run(py::module_& module);
void bind_preferences(py::module_& module);
void bind_ops(py::module_& module);
void bind_trainer(py::module_& module);
void bind_plan(py::module_& module);

/// Converts a Python object's attributes. Functions and mappings record only that they are set.
Options as_options(py::handle object);

std::vector<Prompt> as_prompts(const std::vector<Row>& rows);

/// Raises the engine's errors as the exceptions of `inphase._engine`.
void translate_exception(std::exception_ptr exception);

/// Returns a predicate that runs Python's signal handlers and then `callback`, which may be None.
/// It can be called without the GIL, for as long as `callback` lives.
std::function<bool()> stop_check(py::handle callback);

/// A method of `object` as a function that takes the GIL for the length of each call.
template <typename Result>
auto method(py::handle object, const char* name) {
  return [object, name](const auto&... arguments) {
    const py::gil_scoped_acquire gil;
    try {
      return object.attr(name)(arguments...).template cast<Result>();
    } catch (const py::error_already_set& error) {
      // Translate it, so that other ranks see a stop and not a failure.
      if (error.matches(py::module_::import("inphase._engine").attr("Interrupted"))) {
        throw Interrupted();
      }
      throw;
    }
  };
}

}  // namespace inphase::bindings
