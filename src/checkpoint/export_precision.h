#pragma once

#include <set>

#include "checkpoint/export.h"

namespace inphase {

/// The names of the sections to export in float32: all that training changed, if rounding them to
/// their published dtypes would undo too much of that change, and otherwise none.
std::set<std::string> sections_needing_float32(const ModelFolder& source,
                                               const WeightSource& weights,
                                               const ExportOptions& options);

}  // namespace inphase
