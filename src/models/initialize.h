#pragma once

#include "models/model.h"

namespace inphase {

/// Gives a section fresh values that depend only on the seed, its name and the kind of device.
void initialize_randomly(const Model& model, const SectionRef& ref, uint64_t seed);

/// The same for all of the adapter's sections.
void initialize_adapter(Model& model, uint64_t seed);

}  // namespace inphase
