#pragma once

#include "checkpoint/model_folder.h"

namespace inphase {

/// The values of one of the model's tensors, in any floating-point dtype.
using WeightSource = std::function<Tensor(const Section& section)>;

/// The float32 masters of a live model.
WeightSource weights_of(Model& model);

struct ExportOptions {
  std::string dtype;     // of the model's tensors; empty keeps each one's published dtype
  bool replace = false;  // otherwise the destination must be absent or empty
};

/// Writes a Hugging Face folder like `source`, with the same files, names, shapes and dtypes, and
/// new values for the model's tensors. Every other tensor and small file is copied.
void export_model(const ModelFolder& source, const WeightSource& weights, const Path& destination,
                  const ExportOptions& options = {});

}  // namespace inphase
