#pragma once

#include "checkpoint/export.h"

namespace inphase {

/// The tensors that an export writes, by the name of their file.
using Shards = std::map<std::string, std::vector<PendingTensor>>;

/// Nothing is read yet, so the arguments must outlive the result.
Shards plan_shards(const ModelFolder& source, const WeightSource& weights,
                   const ExportOptions& options);

}  // namespace inphase
