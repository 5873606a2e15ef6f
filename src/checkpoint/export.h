#pragma once

#include "checkpoint/model_folder.h"

namespace inphase {

/// The float32 masters of a live model that was loaded from `source`, with any adapter merged in.
WeightSource weights_of(Model& model, const ModelFolder& source);

struct ExportOptions {
  std::string dtype;     // of the model's tensors; empty keeps each one's published dtype
  bool replace = false;  // otherwise the destination must be absent or empty
};

/// Refuses a destination that is neither absent nor empty.
void require_vacant(const Path& destination);

/// Writes a Hugging Face folder like `source`, with the same files, names, shapes and dtypes, and
/// new values for the model's tensors. Every other tensor and small file is copied.
void export_model(const ModelFolder& source, const WeightSource& weights, const Path& destination,
                  const ExportOptions& options = {});

}  // namespace inphase
