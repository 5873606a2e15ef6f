#pragma once

#include "bindings/bindings.h"
#include "rl/options.h"

namespace inphase::bindings {

/// All that Python's options object says about a run. Paths and counts are the caller's to add.
RunOptions read_run_options(py::handle options, SamplingOptions sampling, Mesh mesh);

}  // namespace inphase::bindings
