#pragma once

#include "models/model.h"

namespace inphase {

enum class Part { kBase, kAdapter };

/// Gives a part's weights fresh values that depend only on the seed, their names and the kind of
/// device.
void initialize_randomly(Model& model, uint64_t seed, Part part);
void initialize_randomly(const Model& model, const SectionRef& ref, uint64_t seed);

}  // namespace inphase
