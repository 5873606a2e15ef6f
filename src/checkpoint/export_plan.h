#pragma once

#include <set>

#include "checkpoint/export.h"

namespace inphase {

/// The tensors that an export writes, by the name of their file.
using Shards = std::map<std::string, std::vector<PendingTensor>>;

/// The dtype in which the tensor is exported by default.
at::ScalarType plain_dtype(const StoredWeight& weight);

/// The whole model whose sections an export writes, without memory for its weights.
std::unique_ptr<Model> declare_exported(const ModelFolder& source, const ExportOptions& options);

/// Nothing is read yet, so the arguments must outlive the result. `in_float32` names sections.
Shards plan_shards(const ModelFolder& source, const WeightSource& weights,
                   const ExportOptions& options, const std::set<std::string>& in_float32);

}  // namespace inphase
