#pragma once

#include "models/model.h"

namespace inphase {

/// Gives every weight a fresh value that depends only on the seed, its name and the kind of device.
void initialize_randomly(Model& model, uint64_t seed);

}  // namespace inphase
