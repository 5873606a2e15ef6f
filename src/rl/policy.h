#pragma once

#include "checkpoint/model_folder.h"
#include "sample/sampler.h"

namespace inphase {

/// A loaded model with the folder that it came from, and a sampler over the same weights.
struct Policy {
  Policy(ModelFolder source, const LoadOptions& options)
      : folder(std::move(source)), model(folder.load(options)), sampler(*model) {}

  ModelFolder folder;
  std::unique_ptr<Model> model;
  Sampler sampler;
};

}  // namespace inphase
