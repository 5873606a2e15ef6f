#pragma once

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "ops/numerics.h"

// The engine's Python interface, which python/inphase/_engine.pyi describes.
namespace inphase::bindings {

namespace py = pybind11;

inline ops::Numerics numerics_of(bool exact) {
  return exact ? ops::Numerics::kExact : ops::Numerics::kFast;
}

/// Engine calls run without the GIL: autograd insists on it, and other Python threads go on.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_parallel(py::module_& module);
void bind_model(py::module_& module);
void bind_run(py::module_& module);
void bind_ops(py::module_& module);
void bind_testing(py::module_& module);
void bind_mixer_testing(py::module_& testing);
void bind_sparse_testing(py::module_& testing);
void bind_faults(py::module_& testing);

/// Lets Python run its signal handlers, then asks `callback`, which may be None. It may be called
/// without the GIL, for as long as `callback` lives.
std::function<bool()> stop_check(py::handle callback);

}  // namespace inphase::bindings
