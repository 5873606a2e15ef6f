#pragma once

#include "bindings/bindings.h"

namespace inphase::bindings {

void bind_mixer_testing(py::module_& testing);
void bind_packed_testing(py::module_& testing);
void bind_skinny_testing(py::module_& testing);
void bind_sparse_testing(py::module_& testing);
void bind_gradients(py::module_& testing);
void bind_faults(py::module_& testing);
void bind_thread_ranks(py::module_& testing);

}  // namespace inphase::bindings
