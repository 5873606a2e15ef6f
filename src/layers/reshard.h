#pragma once

#include "layers/parameter.h"

namespace inphase {

/// Gives the parameters `to` the values of `from`, which are the same model's under FSDP with a
/// narrower TP. It is collective, and holds only one gathered parameter at a time.
void reshard(Parameters& from, Parameters& to);

}  // namespace inphase
