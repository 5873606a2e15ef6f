#pragma once

#include "core/files.h"

namespace inphase {

/// The host's memory that this process could still take. A container's or a batch job's limit
/// counts too. `root` stands in for the root of the file system.
int64_t available_host_bytes(const Path& root = "/");

}  // namespace inphase
